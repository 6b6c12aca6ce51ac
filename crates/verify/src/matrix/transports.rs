//! Which transports a job tests.

use std::time::Duration;

use ferrywire::{Result, Settings};
use ferrywire_job::Job;
use ferrywire_transport::{self as transport, ErrorKind};

/// Collective. Those that the settings name or, with none, those that any rank has.
///
/// So a rank whose NIC has gone fails the run, where a program would fall back to TCP.
pub fn to_test(job: &Job, settings: &Settings, timeout: Duration) -> Result<Vec<String>> {
    let named = settings.transport_names()?;
    let options = settings.options()?;
    let is_here = |name: &&str| match *name {
        "tcp" => true,
        "shm" => job.size() == 1 || (0..job.size()).filter(|&it| job.shares_host(it)).count() > 1,
        _ => transport::open(name, &options).err().is_none_or(|it| it.kind() != ErrorKind::Absent),
    };
    let here = match &named {
        Some(names) => names.clone(),
        None => transport::AUTOMATIC.into_iter().filter(is_here).collect(),
    };
    let cards = job.all_gather(here.join(",").as_bytes(), Some(timeout))?;
    let mut names: Vec<String> = Vec::new();
    for name in cards.iter().flat_map(|card| card.split(|&byte| byte == b',')) {
        let name = String::from_utf8_lossy(name).into_owned();
        if !names.contains(&name) {
            names.push(name);
        }
    }
    // Partners on other hosts need a second transport.
    let spans_hosts = (0..job.size()).any(|rank| !job.shares_host(rank));
    if spans_hosts && let Some(second) = names.iter().find(|name| *name != "shm").cloned() {
        let shm = names.iter_mut().filter(|name| *name == "shm");
        shm.for_each(|name| *name = format!("shm,{second}"));
    }
    Ok(names)
}
