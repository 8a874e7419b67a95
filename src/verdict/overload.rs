//! `overload`: the service does not keep up with what reaches it.

use super::{Case, Cause, Chart, Confidence, Finding, Note, Severity, Suspect, Verdict, quantile, sorted};
use crate::{
    rules::MANY_REQUESTS,
    sample::{Class, Flow, Namespace, Peer, Role, TcpSocket, TcpState},
    words::{bytes, count, duration, plural},
};

/// With this much unread, the receive window is closing and the sender is held up.
const BACKLOG_BYTES: u32 = 32 * 1024;

pub(super) fn judge(suspect: Suspect, earlier: &[Finding]) -> Vec<Finding> {
    let is_blocked = earlier.iter().any(|finding| finding.verdict == Verdict::Upstream && finding.is_raised());
    suspect
        .flows
        .iter()
        .flat_map(|flow| [clients_gave_up(suspect, flow, is_blocked), not_reading(suspect, flow)])
        .flatten()
        .collect()
}

/// A request came, and nothing has been sent since.
fn is_unanswered(socket: &TcpSocket) -> bool {
    socket.activity.is_none_or(|activity| {
        activity.segments_in > 0 && (activity.segments_out == 0 || activity.sent_ms > activity.received_ms)
    })
}

fn clients_gave_up(suspect: Suspect, flow: &Flow, is_blocked: bool) -> Option<Finding> {
    let Peer::Listener(listener) = flow.peer else { return None };
    let left = flow.in_state(TcpState::CloseWait).filter(|socket| is_unanswered(socket));
    let ages = sorted(left.filter_map(TcpSocket::silence).filter(|age| *age >= 1.0));
    if ages.len() < MANY_REQUESTS {
        return None;
    }
    let turnover =
        suspect.case.past.group(suspect.process, Class::CloseWait, Some(flow.peer)).and_then(|past| past.turnover);
    let closed = turnover.map_or(0, |turnover| turnover.released);
    let turns_over = turnover.is_some_and(|turnover| closed > 0 && i64::from(closed) * 2 >= turnover.net);
    let oldest = quantile(&ages, 0.9);
    // Old ones that are never closed are a leak, unless the workers that would close them are known to be blocked.
    if oldest >= suspect.thresholds.stale_after && !turns_over && !is_blocked {
        return None;
    }
    let confidence = if turns_over || is_blocked { Confidence::High } else { Confidence::Medium };
    let summary = format!("Clients of {} on {listener} leave before they are answered", suspect.process);
    let mut finding = Finding::new(Cause::ClientsGaveUp, Severity::Warning, confidence, summary)
        .about(suspect.process)
        .towards(flow.peer);
    finding.outlook = format!("It is still working for {} that have gone", plural(ages.len(), "client"));
    let text = format!(
        "{} in CLOSE_WAIT with a request and no response; the clients left up to {} ago",
        plural(ages.len(), "accepted socket"),
        duration(oldest)
    );
    finding
        .evidence
        .push(Note::new("abandoned_requests", text).count("sockets", ages.len()).figure("oldest_seconds", oldest));
    let why = match (turns_over, is_blocked) {
        (true, _) => format!("{} were closed while we watched", count(closed)),
        (_, true) => "the workers that would close them are waiting upstream".to_owned(),
        _ => format!("none has stayed for {}", duration(suspect.thresholds.stale_after)),
    };
    finding.ruled_out.push(Note::new("leak", format!("A leak ({why})")));
    finding.socket_ages = Some(Chart::histogram(&ages, 24));
    Some(finding)
}

/// For how long data has lain unread, at least.
fn unread_seconds(socket: &TcpSocket) -> f64 {
    let untouched = f64::from(socket.seen.untouched_ms) / 1000.0;
    socket.activity.map_or(untouched, |activity| untouched.max(f64::from(activity.received_ms) / 1000.0))
}

/// Data that keeps coming, or would if there were room; unlike one response that was left behind.
pub(super) fn is_a_stream(socket: &TcpSocket) -> bool {
    const PROMPT_RESPONSE_MS: u32 = 10_000;
    let Some(activity) = socket.activity else { return socket.recv_queue >= BACKLOG_BYTES };
    let went_on_for_long =
        activity.sent_ms.saturating_sub(activity.received_ms) > PROMPT_RESPONSE_MS && activity.segments_in >= 10;
    socket.recv_queue >= BACKLOG_BYTES || went_on_for_long
}

fn not_reading(suspect: Suspect, flow: &Flow) -> Option<Finding> {
    let thresholds = suspect.thresholds;
    let unread = || flow.in_state(TcpState::Established).filter(|socket| socket.recv_queue > 0);
    unread().next()?;
    let stalled_for = |socket: &TcpSocket| {
        // A trickle keeps the last arrival fresh. If nothing was ever read, it has waited since we last spoke.
        let since_start = socket
            .activity
            .filter(|_| socket.never_read() && is_a_stream(socket))
            .map(|it| f64::from(it.sent_ms) / 1000.0);
        let is_piling_up = socket.recv_queue >= BACKLOG_BYTES
            && socket.seen.untouched_ms >= 1500
            && !suspect.case.past.is_continuous();
        unread_seconds(socket).max(since_start.unwrap_or(0.0)).max(if is_piling_up {
            thresholds.slow_after
        } else {
            0.0
        })
    };
    let mut stalled: Vec<_> = unread().filter(|socket| stalled_for(socket) >= thresholds.slow_after).collect();
    // Small amounts matter only as requests that many clients wait on.
    if !flow.peer.is_inbound() || stalled.len() < MANY_REQUESTS {
        stalled.retain(|socket| is_a_stream(socket));
    }
    let ages = sorted(stalled.iter().map(|socket| stalled_for(socket)));
    // One or two may be a paused download, and get longer.
    if ages.is_empty() || (ages.len() < 3 && quantile(&ages, 1.0) < thresholds.stale_after) {
        return None;
    }
    let total: u64 = stalled.iter().map(|socket| u64::from(socket.recv_queue)).sum();
    let summary = format!("{} is not reading its connections {}", suspect.process, suspect.place(flow.peer));
    let confidence = if ages.len() < 3 { Confidence::Medium } else { Confidence::High };
    let mut finding = Finding::new(Cause::NotReading, Severity::Warning, confidence, summary)
        .about(suspect.process)
        .towards(flow.peer);
    finding.outlook = format!("{} has arrived and is not being handled", bytes(total));
    let longest = quantile(&ages, 1.0);
    let text = format!(
        "{} of {} hold unread data, for up to {}",
        count(ages.len()),
        plural(flow.sockets.len(), "connection"),
        duration(longest)
    );
    finding.evidence.push(
        Note::new("unread_data", text)
            .count("sockets", ages.len())
            .count("unread_bytes", total)
            .figure("longest_seconds", longest),
    );
    finding.ruled_out.push(Note::new("upstream", "The peer and the network (the data is already here)"));
    finding.socket_ages = Some(Chart::histogram(&ages, 24));
    Some(finding)
}

pub(super) fn accept_queues(case: Case) -> Vec<Finding> {
    let mut findings: Vec<Finding> = Vec::new();
    for namespace in &case.survey.sample.namespaces {
        for listener in namespace.tcp.iter().filter(|socket| socket.role == Role::Listener && socket.recv_queue > 0) {
            // With SO_REUSEPORT, several sockets listen on one address.
            let is_told = |finding: &Finding| {
                finding.listener == Some(listener.local) && finding.namespace_id == Some(namespace.id)
            };
            if !findings.iter().any(is_told) {
                findings.extend(accept_queue(case, namespace, listener));
            }
        }
    }
    findings
}

fn accept_queue(case: Case, namespace: &Namespace, listener: &TcpSocket) -> Option<Finding> {
    /// /proc does not give the limit, and a healthy service keeps its queue near empty.
    const LONG_QUEUE: u32 = 100;
    let process = listener.owner.and_then(|pid| case.survey.sample.process(pid)).filter(|process| process.selected)?;
    let peer = Peer::Listener(listener.local);
    let limit = namespace.listen_drops.iter().any(|(at, _)| *at == listener.local).then_some(listener.send_queue);
    let drops = case.past.listeners.iter().find(|past| past.netns == namespace.id && past.listener == listener.local);
    let queued = case.survey.census.ownerless(namespace, peer).into_iter().flat_map(|flow| &flow.sockets);
    let queued = queued
        .filter(|socket| matches!(socket.state, TcpState::Established | TcpState::CloseWait) && socket.inode == 0);
    let gone = queued.clone().filter(|socket| socket.state == TcpState::CloseWait).count();
    let longest = queued
        .filter_map(|socket| socket.activity)
        .map(|activity| f64::from(activity.sent_ms) / 1000.0)
        .fold(0.0, f64::max);

    let length = listener.recv_queue;
    let is_full = match limit {
        // A queue that is full for an instant, and turns nobody away, is a burst.
        Some(limit) => {
            (length > limit && longest >= 1.0) || (length * 10 >= limit.saturating_mul(9) && drops.is_some())
        }
        None => length >= LONG_QUEUE,
    };
    if !is_full {
        return None;
    }
    let confidence = if limit.is_some() { Confidence::High } else { Confidence::Low };
    let summary = format!("{process} does not accept connections on {} fast enough", listener.local);
    let mut finding = Finding::new(Cause::AcceptQueue, Severity::critical_if(drops.is_some()), confidence, summary)
        .inside(namespace)
        .about(process)
        .towards(peer);
    finding.outlook = match limit {
        Some(_) => format!("Its accept queue is full at {}, so new clients hang or time out", count(length)),
        None => format!("{} wait in its accept queue", plural(length, "connection")),
    };
    let text = format!(
        "{} not yet accepted; {} of their clients have already left",
        plural(length, "connection"),
        count(gone)
    );
    let text = if longest > 0.0 { format!("{text}, and the first has waited {}", duration(longest)) } else { text };
    finding.evidence.push(Note::new("accept_queue", text).count("queued", length).count("clients_gone", gone));
    if let Some(limit) = limit {
        let (code, text) = match namespace.somaxconn {
            Some(somaxconn) if limit >= somaxconn => (
                "backlog_cut_by_somaxconn",
                "net.core.somaxconn caps it; the program asked for that many or more".to_owned(),
            ),
            Some(somaxconn) => (
                "backlog_set_by_program",
                format!("the program chose it, below the system's cap of {}", count(somaxconn)),
            ),
            None => ("backlog", "the lower of what the program asked for and the system's cap".to_owned()),
        };
        let note = Note::new(code, format!("The backlog is {}: {text}", count(limit))).count("backlog", limit);
        finding.evidence.push(namespace.somaxconn.into_iter().fold(note, |note, cap| note.count("somaxconn", cap)));
    }
    if let Some(past) = drops {
        let text = format!("{} turned away in {}", plural(past.drops, "connection attempt"), duration(past.seconds));
        finding
            .evidence
            .push(Note::new("drops", text).count("drops", past.drops).figure("watched_seconds", past.seconds));
    }
    finding.ruled_out.push(Note::new("leak", "A leak (queued connections hold no descriptor, even in CLOSE_WAIT)"));
    Some(finding)
}
