//! Processes in network namespaces of their own.

use crate::stage::{net::*, product::*, *};

crate::tests![a_container_has_its_own_range_and_name, without_sys_admin_counts_remain_and_the_gap_is_stated];

/// CAP_DAC_READ_SEARCH and CAP_SYS_PTRACE, as in the systemd unit.
const UNIT_CAPABILITIES: &[u64] = &[2, 19];

fn a_container_has_its_own_range_and_name() {
    let pid = orders(|| {
        sandbox::own_network();
        few_ports();
        broker(BROKER, answers);
        many(590, || ask(BROKER))
    });
    pretend(&format!("/proc/{pid}/cgroup"), &format!("0::/system.slice/docker-{}.scope\n", "7e".repeat(32)));
    let report = diagnose("--watch 0s");
    let pool = &report.list("port_pools")[0];
    assert_eq!(
        (&pool["netns"], &pool["capacity"], &pool["available"]),
        (&"docker-7e7e7e7e7e7e".into(), &600.into(), &10.into())
    );
    assert_eq!(report.finding("port_exhaustion/held_connections")["service"], "docker-7e7e7e7e7e7e");
    assert!(!report.is_blind_to("socket_ages"));
}

fn without_sys_admin_counts_remain_and_the_gap_is_stated() {
    let in_a_container = |handle: fn(_) -> _, connections| {
        orders(|| {
            sandbox::own_network();
            broker(BROKER, handle);
            many(connections, || send(BROKER))
        })
    };
    let look = |pid: u32| {
        Report::of(with_only(UNIT_CAPABILITIES, &mut sockwatch(&format!("diagnose --watch 1s --pid {pid}"))))
    };
    let healthy = look(in_a_container(hangs, 3));
    assert!(
        healthy.0["status"] == "ok" && healthy.is_blind_to("socket_ages") && healthy.is_blind_to("sysctls"),
        "{healthy:?}"
    );
    assert_eq!(
        (&healthy.list("port_pools")[0]["used"], &healthy.list("port_pools")[0]["available_inferred"]),
        (&3.into(), &true.into())
    );

    let leaky = in_a_container(rejects, 300);
    let report = until(|| look(leaky), |report| report.raised() == ["fd_leak/close_wait"]);
    assert_eq!(report.finding("fd_leak/close_wait")["confidence"], "low");

    let _agent = Agent::of(with_only(UNIT_CAPABILITIES, &mut Agent::command(QUICK)));
    let scrape = until_metric("finding cause=close_wait service=orders", |level| level.is_some());
    assert_eq!(scrape.get("blind_spots source=socket_ages"), Some(1.0));
}
