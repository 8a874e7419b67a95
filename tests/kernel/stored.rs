//! Captures and agent state.

use std::{fs, os::unix::fs::PermissionsExt};

use nix::{
    mount::{MsFlags, mount},
    sys::signal::Signal,
};

use crate::stage::{net::*, product::*, *};

crate::tests![
    a_capture_gives_the_same_report_after_the_process_is_gone,
    the_agent_keeps_a_capture_of_a_critical_finding,
    history_survives_a_kill_and_stays_out_of_real_history,
    unreadable_state_is_set_aside,
    a_full_or_read_only_disk_does_not_stop_the_metrics,
    version_1_files_still_open,
];

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures");

fn mode(path: &str) -> u32 {
    fs::metadata(path).unwrap().permissions().mode() & 0o777
}

fn a_capture_gives_the_same_report_after_the_process_is_gone() {
    broker(BROKER, rejects);
    let pid = orders(|| leak(20, || send(BROKER)));
    expect(pid, &["fd_leak/close_wait"]);
    let formats = ["text", "json", "markdown", "html"];
    let live = formats.map(|format| {
        run(&mut sockwatch(&format!("diagnose {QUICK} --watch 1s --error EMFILE --format {format} --save {format}")))
    });
    end(pid);
    for (format, live) in formats.into_iter().zip(live) {
        let replayed = run(&mut sockwatch(&format!("diagnose --from {format} --format {format}")));
        assert_eq!((replayed.code, replayed.out, mode(format)), (live.code, live.out, 0o600));
    }
}

fn the_agent_keeps_a_capture_of_a_critical_finding() {
    broker(BROKER, rejects);
    let _agent = Agent::start(QUICK);
    let pid = orders(|| many(40, || send(BROKER)));
    until(log, |log| log.contains("saved a capture"));
    end(pid);
    let offer = diagnose("--watch 0s --socket agent.sock --error EMFILE").0["error"]["look_next"]
        .as_array()
        .unwrap()
        .last()
        .unwrap()["text"]
        .clone();
    let arguments = offer.as_str().unwrap().split_once("sockwatch diagnose ").unwrap().1;
    assert_eq!(diagnose(arguments).finding("fd_leak/close_wait")["pid"], pid);
    assert_eq!(mode("agent.sock"), 0o660);
}

fn history_survives_a_kill_and_stays_out_of_real_history() {
    let agent = Agent::start("--time-scale 300");
    orders(|| leak(100, numbered_file));
    until_metric("finding cause=files", |level| level.is_some());
    let saved_at = || fs::metadata("state/history-x300").unwrap().modified().unwrap();
    let before = saved_at();
    until(saved_at, |now| *now > before);
    agent.stop(Signal::SIGKILL);

    // A new history would need six seconds, and so more samples than these.
    let agent = Agent::start("--time-scale 300 --interval 1s");
    assert_eq!(scrape().get("fd_trend service=orders shape=ramp"), Some(1.0));
    assert!(agent.stop(Signal::SIGTERM).success() && !fs::exists("agent.sock").unwrap());
    let _agent = Agent::start("");
    assert_eq!(scrape().get("fd_trend service=orders shape=unknown"), Some(1.0));
}

fn unreadable_state_is_set_aside() {
    fs::create_dir("state").unwrap();
    for (number, (content, cause)) in
        [("garbage", "not a sockwatch state"), ("sockwatch-state 99\n", "format version 99")].into_iter().enumerate()
    {
        fs::write("state/history", content).unwrap();
        assert!(Agent::start("").stop(Signal::SIGTERM).success());
        assert!(log().contains(cause), "{}", log());
        assert_eq!(fs::read_to_string(format!("state/history.unreadable-{}", number + 1)).unwrap(), content);
        assert!(fs::read("state/history").unwrap().starts_with(b"sockwatch-state 1\n"));
    }
}

fn a_full_or_read_only_disk_does_not_stop_the_metrics() {
    fs::create_dir("state").unwrap();
    mount(Some("tmpfs"), "state", Some("tmpfs"), MsFlags::empty(), Some("size=64k")).unwrap();
    fs::write("state/filler", [0; 1 << 17]).unwrap_err();
    let agent = Agent::start("");
    until_metric("blind_spots source=storage", |blind| blind == Some(1.0));
    assert_eq!(for_samples(25, |_| ()).get("status status=ok"), Some(1.0));
    assert_eq!(log().matches("No space left").count(), 1, "{}", log());
    fs::remove_file("state/filler").unwrap();
    until_metric("blind_spots source=storage", |blind| blind == Some(0.0));
    agent.stop(Signal::SIGTERM);

    mount(None::<&str>, "state", None::<&str>, MsFlags::MS_REMOUNT | MsFlags::MS_RDONLY, None::<&str>).unwrap();
    let _agent = Agent::start("");
    assert_eq!(
        until_metric("blind_spots source=storage", |blind| blind == Some(1.0)).get("status status=ok"),
        Some(1.0)
    );
}

fn version_1_files_still_open() {
    let report = diagnose(&format!("--from '{FIXTURES}/v1.capture'"));
    assert_eq!(report.raised(), ["fd_leak/close_wait"]);
    assert_eq!(report.finding("fd_leak/close_wait")["service"], "leaky_orders");

    fs::create_dir("state").unwrap();
    fs::copy(format!("{FIXTURES}/v1.state"), "state/history").unwrap();
    assert!(Agent::start("").stop(Signal::SIGTERM).success());
    assert!(!log().contains("set aside"), "{}", log());
    let saved = fs::read("state/history").unwrap();
    let history =
        std::io::read_to_string(flate2::read::GzDecoder::new(&saved[b"sockwatch-state 1\n".len()..])).unwrap();
    assert!(history.contains("leaky_orders"), "what is usual for its destination was lost");
}
