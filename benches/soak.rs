//! Checks that the agent's own descriptors and memory stay flat while processes, namespaces, destinations and findings
//! come and go: `cargo bench --bench soak [SAMPLES]`. The default of 20,000 samples takes 34 minutes.

#[path = "../tests/stage/mod.rs"]
mod stage;

use std::collections::VecDeque;

use stage::{net::*, product::*, *};

fn main() {
    let samples = std::env::args().skip(1).find(|argument| argument != "--bench");
    let samples: u32 = samples.map_or(20_000, |samples| samples.parse().expect("a number of samples"));
    sandbox::enter(samples / 2 + 120, || soak(samples));
}

fn short_lived(number: usize) -> u32 {
    let destination = format!("127.3.{}.{}:7001", number / 250 % 250, number % 250 + 1);
    spawn(format!("job{number}"), || match number % 4 {
        0 => {
            sandbox::own_network();
            broker(BROKER, rejects);
            leak(50, || send(BROKER));
        }
        1 => leak(40, move || send(&destination)),
        2 => every(20, move || drop(ask(&destination))),
        _ => leak(10, std::io::pipe),
    })
}

fn soak(samples: u32) {
    broker("0.0.0.0:7001", rejects);
    orders(|| every(30, || drop(many(fastrand::usize(..40), || ask(BROKER)))));
    // Each sample counts as five minutes, so that history passes its five weeks halfway through.
    let agent = Agent::start(&format!("{QUICK} --time-scale 3000"));
    let (mut jobs, mut numbers) = (VecDeque::new(), 0..);
    let mut tenths = Vec::new();
    for tenth in 1..=10 {
        let (mut descriptors, mut megabytes) = (usize::MAX, 0.0_f64);
        while scrape().get("samples_total").unwrap() < f64::from(samples / 10 * tenth) {
            jobs.extend(numbers.next().map(short_lived));
            jobs.drain(..jobs.len().saturating_sub(12)).for_each(end_family);
            pause(500);
            descriptors = descriptors.min(agent.descriptors());
            megabytes = megabytes.max(agent.megabytes("VmRSS"));
        }
        println!("{:>6} samples: at least {descriptors} descriptors, at most {megabytes:.1} MB", samples / 10 * tenth);
        tenths.push((descriptors, megabytes));
    }
    let (settled, last) = (tenths[4], tenths[9]);
    println!("{} findings started and ended", log().matches("\nended ").count());
    assert!(last.0 <= settled.0 + 2 && last.1 <= settled.1 * 1.1, "it grew in the second half");
}

fn end_family(pid: u32) {
    let children = std::fs::read_to_string(format!("/proc/{pid}/task/{pid}/children")).unwrap();
    end(pid);
    children.split_whitespace().for_each(|child| end(child.parse().unwrap()));
}
