//! Lends the agent's history to `diagnose` and `top`, over a Unix socket. The agent only writes; it reads no request.

use std::{
    fs::{self, Permissions},
    io,
    os::unix::{
        fs::{FileTypeExt, PermissionsExt},
        net::{UnixListener, UnixStream},
    },
    path::{Path, PathBuf},
    thread,
    time::Duration,
};

use anyhow::{Context, ensure};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketType, sockopt};
use serde::{Deserialize, Serialize};

use super::snapshot::Board;
use crate::{collect, history::Past, store::Format};

const FORMAT: Format = Format { kind: "loan", version: 1 };
const TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Loan {
    /// Without the boot ID: both ends run on one kernel, and a container may show each of them a different one.
    pub pid_namespace: String,
    /// Where the agent keeps its captures.
    pub state_dir: Option<PathBuf>,
    pub past: Past,
}

/// Removes the socket when dropped.
pub struct Lender(PathBuf);

impl Lender {
    pub(super) fn start(path: &Path, board: Board) -> anyhow::Result<Self> {
        let listener = bind(path).with_context(|| path.display().to_string())?;
        thread::Builder::new().name("lender".into()).spawn(move || {
            for client in listener.incoming() {
                let Ok(client) = client else {
                    thread::sleep(TIMEOUT);
                    continue;
                };
                client.set_write_timeout(Some(TIMEOUT)).ok();
                FORMAT.write(client, &board.fresh().as_ref().map(|snapshot| &snapshot.loan)).ok();
            }
        })?;
        Ok(Self(path.into()))
    }
}

impl Drop for Lender {
    fn drop(&mut self) {
        fs::remove_file(&self.0).ok();
    }
}

fn bind(path: &Path) -> anyhow::Result<UnixListener> {
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    if fs::symlink_metadata(path).is_ok_and(|existing| existing.file_type().is_socket()) {
        ensure!(
            connect(path).is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused),
            "another agent is using it"
        );
        fs::remove_file(path)?;
    }
    // The agent's umask keeps everyone else out until the group is let in.
    let listener = UnixListener::bind(path)?;
    fs::set_permissions(path, Permissions::from_mode(0o660))?;
    Ok(listener)
}

/// The standard library's connect would wait for good on a stopped agent with a full queue.
fn connect(path: &Path) -> io::Result<UnixStream> {
    let socket = net::socket(AddressFamily::UNIX, SocketType::STREAM, None)?;
    for direction in [sockopt::Timeout::Send, sockopt::Timeout::Recv] {
        sockopt::set_socket_timeout(&socket, direction, Some(TIMEOUT))?;
    }
    net::connect(&socket, &SocketAddrUnix::new(path)?)?;
    Ok(socket.into())
}

/// `Ok(None)` where no agent runs.
pub fn borrow(path: &Path) -> anyhow::Result<Option<Loan>> {
    let agent = match connect(path) {
        Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused) => {
            return Ok(None);
        }
        connected => connected?,
    };
    let loan: Loan = FORMAT.read::<Option<_>>(agent)?.context("it has no fresh sample")?;
    ensure!(loan.pid_namespace == collect::pid_namespace(), "it runs in another PID namespace");
    Ok(Some(loan))
}
