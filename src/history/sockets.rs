//! Follows each socket from one sample to the next.

use rustc_hash::FxHashMap;

use crate::{
    rules::Rules,
    sample::{Activity, Class, InodeMap, Namespace, NamespaceId, Peer, Pid, Sample, Seen, TcpSocket, TcpState},
};

/// What happened between two samples.
#[derive(Debug, Default)]
pub struct Changes {
    pub opened: FxHashMap<(Pid, Peer), u32>,
    /// Connections that were closed or used again after they had come to look leaked.
    pub released: FxHashMap<(Pid, Class, Peer), u32>,
    /// Seconds between the two dumps of each namespace that was dumped anew.
    pub elapsed: FxHashMap<NamespaceId, f64>,
}

/// Also gives the sockets of `sample` their ages as we have seen them, and its dead sockets their former peers.
pub fn compare(previous: &Sample, sample: &mut Sample, rules: &Rules) -> Changes {
    let mut changes = Changes::default();
    let mut vanished = FxHashMap::default();
    for namespace in &mut sample.namespaces {
        if let Some(before) = previous.namespace(namespace.id).filter(|before| before.dumped_at < namespace.dumped_at) {
            changes.elapsed.insert(namespace.id, namespace.dumped_at - before.dumped_at);
            let long_silent = |socket: &TcpSocket| {
                let owner = previous.process(socket.owner?)?;
                let (class, thresholds) = (class_of(socket)?, rules.thresholds_for(&owner.service));
                // Half the threshold, so that sockets which expire just short of it count too.
                (socket.silence()? >= thresholds.silence_for(class) / 2.0).then_some((
                    owner.key.pid,
                    class,
                    socket.peer()?,
                ))
            };
            compare_namespace(before, namespace, &mut changes, &mut vanished, long_silent);
        }
    }
    for process in &mut sample.processes {
        let Some(descriptors) = process.descriptors.as_mut().filter(|descriptors| !descriptors.dead.is_empty()) else {
            continue;
        };
        let before = previous.process(process.key.pid).filter(|before| before.key == process.key);
        let known: FxHashMap<_, _> =
            before.iter().flat_map(|before| before.dead_sockets()).map(|dead| (dead.inode, dead)).collect();
        for dead in &mut descriptors.dead {
            if let Some(known) = known.get(&dead.inode) {
                (dead.examined, dead.former_peer) = (known.examined, known.former_peer);
            } else if let Some(peer) = vanished.get(&dead.inode) {
                (dead.examined, dead.former_peer) = (true, Some(*peer));
            }
        }
    }
    changes
}

pub fn class_of(socket: &TcpSocket) -> Option<Class> {
    match socket.state {
        TcpState::Established => Some(Class::IdleConnections),
        TcpState::CloseWait => Some(Class::CloseWait),
        TcpState::FinWait2 => Some(Class::HalfClosed),
        _ => None,
    }
}

/// The ages stand still, so that nothing comes to look older than it is known to be.
fn carried_activity(old: Option<&TcpSocket>, socket: &TcpSocket) -> Activity {
    let Some((old, mut activity)) = old.and_then(|old| Some((old, old.activity?))) else {
        return Activity { timestamps: true, ..Activity::default() };
    };
    if socket.state != old.state || socket.recv_queue != old.recv_queue {
        activity.bytes_in = activity.bytes_in.wrapping_add(socket.recv_queue.saturating_sub(old.recv_queue));
        (activity.received_ms, activity.acked_ms) = (0, 0);
    }
    activity
}

fn compare_namespace(
    before: &Namespace,
    now: &mut Namespace,
    changes: &mut Changes,
    vanished: &mut FxHashMap<u32, Peer>,
    long_silent: impl Fn(&TcpSocket) -> Option<(Pid, Class, Peer)>,
) {
    let elapsed_ms = ((now.dumped_at - before.dumped_at) * 1000.0) as u32;
    let mut unmatched = InodeMap::<u32>::default();
    unmatched.reserve(before.tcp.iter().filter(|socket| socket.inode != 0).count());
    unmatched.extend(
        before.tcp.iter().zip(0..).filter(|(socket, _)| socket.inode != 0).map(|(socket, at)| (socket.inode, at)),
    );
    let bytes_read =
        |socket: &TcpSocket| socket.activity.map(|activity| activity.bytes_in.wrapping_sub(socket.recv_queue));

    for socket in now.tcp.iter_mut().filter(|socket| socket.inode != 0) {
        let old = unmatched.remove(&socket.inode).map(|at| &before.tcp[at as usize]);
        if now.ages_skipped && socket.peer().is_some() {
            socket.activity = Some(carried_activity(old, socket));
        }
        let Some(old) = old else {
            if let Some(key) = socket.owner.zip(socket.peer()) {
                *changes.opened.entry(key).or_default() += 1;
            }
            continue;
        };
        let is_untouched = socket.state == old.state
            && bytes_read(socket) == bytes_read(old)
            && socket.recv_queue >= old.recv_queue
            && (old.recv_queue > 0 || socket.recv_queue == 0);
        socket.seen = Seen {
            known_ms: old.seen.known_ms.saturating_add(elapsed_ms),
            untouched_ms: if is_untouched { old.seen.untouched_ms.saturating_add(elapsed_ms) } else { 0 },
        };
        let spoke_again = !now.ages_skipped && socket.state == old.state && socket.silence() < old.silence();
        if spoke_again && let Some(key) = long_silent(old) {
            *changes.released.entry(key).or_default() += 1;
        }
    }
    for old in unmatched.into_values().map(|at| &before.tcp[at as usize]) {
        vanished.extend(old.peer().map(|peer| (old.inode, peer)));
        if let Some(key) = long_silent(old) {
            *changes.released.entry(key).or_default() += 1;
        }
    }
}
