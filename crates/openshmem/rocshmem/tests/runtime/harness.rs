//! Runs the calling test again as each rank of a job.

use std::process::Command;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use ferrywire::{Result, Settings};
use ferrywire_job::UniqueId;
use ferrywire_rocshmem::stand_in::Kernel;
use ferrywire_rocshmem::{Failure, Options, Plan, Runtime};
use ferrywire_shmem::raw::Pe;
use ferrywire_test_gpu::Driver;
use ferrywire_test_support::process::{Child, Parent, Role, eventually};
use ferrywire_test_support::skip;

pub const BLOCK: usize = 12 << 20;
pub const TCP: &[(&str, &str)] = &[("FERRYWIRE_TRANSPORTS", "tcp")];
pub const SHM: &[(&str, &str)] = &[("ROCSHMEM_BACKEND", "ro")];
/// The networks of [`Job::on_two_hosts`], on which rank 0 is host 1.
pub const RAILS: [&str; 2] = ["192.0.2", "198.51.100"];

pub struct Job<'a> {
    pub ranks: usize,
    /// With none, no GPU is used.
    pub driver: Option<Driver>,
    pub variables: &'a [(&'a str, &'a str)],
    has_hosts: bool,
}

pub struct Rank<'a> {
    pub runtime: &'a Runtime<'a>,
    pub me: usize,
    /// What the handler was told.
    told: Arc<OnceLock<Failure>>,
    /// The offset in the heap of [`BLOCK`] zeroed bytes.
    pub block: u64,
}

/// One rank, before it has joined.
pub struct Start<'a> {
    pub me: usize,
    ranks: usize,
    id: UniqueId,
    pub options: Options,
    parent: &'a Parent,
}

impl<'a> Job<'a> {
    pub fn new(ranks: usize, variables: &'a [(&'a str, &'a str)]) -> Self {
        Self { ranks, driver: None, variables, has_hosts: false }
    }

    pub fn on(self, driver: Driver) -> Self {
        Self { driver: Some(driver), ..self }
    }

    /// Each of two ranks is in a network namespace, with two links to the other.
    pub fn on_two_hosts(self) -> Self {
        Self { has_hosts: true, ..self }
    }

    /// Every rank runs `body`, and then leaves in order.
    pub fn run(self, body: impl FnOnce(&Rank<'_>)) {
        self.start(|start| {
            let in_order = |rank: &Rank<'_>| {
                body(rank);
                rank.barrier();
            };
            start.join(in_order).unwrap().leave().unwrap();
        });
    }

    /// Every rank runs `body`, and none exits until all have ended it or called [`Start::pass`].
    pub fn start(self, body: impl FnOnce(&Start<'_>)) {
        let test = std::thread::current().name().expect("a test's thread has its name").to_owned();
        let role = Role::new(format!("runtime::{test}").leak());
        if role.is_playing() {
            return role.play(|parent| {
                body(&Start::hear(parent, self.ranks));
                parent.say("passed");
                parent.hear();
            });
        }
        let hosts = self.has_hosts.then(two_hosts).flatten();
        if self.has_hosts && hosts.is_none() {
            return skip("root and iproute2, for network namespaces");
        }
        let spawn = |rank: usize| {
            let mut command = match hosts.as_ref().map(|hosts| hosts[rank].id().to_string()) {
                Some(holder) => role.command_under(&["nsenter", "--target", &holder, "--net"]),
                None => role.command(),
            };
            let listen = if self.has_hosts { "0.0.0.0" } else { "127.0.0.1" };
            match self.driver {
                Some(driver) => driver.install(&mut command).env("CUDA_VISIBLE_DEVICES", ""),
                None => command.env("FERRYWIRE_HEAP", "host"),
            };
            command.env("ROCSHMEM_HEAP_SIZE", "16M").env("ROCSHMEM_MAX_NUM_CONTEXTS", "2");
            command.env("FERRYWIRE_LISTEN", listen).envs(self.variables.iter().copied());
            Child::spawn(command)
        };
        let mut ranks: Vec<_> = (0..self.ranks).map(spawn).collect();
        let id = ranks[0].ask("0");
        for (rank, child) in ranks.iter_mut().enumerate().skip(1) {
            child.say(format_args!("{rank} {id}"));
        }
        ranks.iter_mut().for_each(|child| assert_eq!(child.hear(), "passed"));
    }
}

/// The processes that hold the namespaces.
fn two_hosts() -> Option<[Child; 2]> {
    let unshare = |program: &[&str]| {
        let mut command = Command::new("unshare");
        command.arg("--net").args(program);
        command
    };
    unshare(&["ip", "link"]).output().ok().filter(|output| output.status.success())?;
    let hosts = [(); 2].map(|()| Child::spawn(unshare(&["cat"])));
    let ids = hosts.each_ref().map(|host| host.id().to_string());
    for id in &ids {
        let name = || std::fs::read_to_string(format!("/proc/{id}/comm")).unwrap();
        eventually("the namespace exists", || name() == "cat\n");
    }
    let run = |host: usize, script: String| {
        let enter = ["--target", &ids[host], "--net", "sh", "-ec", &script];
        let output = Command::new("nsenter").args(enter).output().unwrap();
        assert!(output.status.success(), "{script}: {output:?}");
        String::from_utf8(output.stdout).unwrap()
    };
    for (rail, network) in RAILS.iter().enumerate() {
        run(0, format!("ip link add rail{rail} type veth peer name rail{rail} netns {}", ids[1]));
        for host in 0..2 {
            let address = format!("ip address add {network}.{}/24 dev rail{rail}", host + 1);
            run(host, format!("{address}; ip link set rail{rail} up; ip link set lo up"));
        }
        let is_up = |host| run(host, format!("ip link show rail{rail}")).contains("state UP");
        eventually("the link is up", || is_up(0) && is_up(1));
    }
    Some(hosts)
}

impl<'a> Start<'a> {
    fn hear(parent: &'a Parent, ranks: usize) -> Self {
        let line = parent.hear().unwrap();
        let numbers: Vec<u8> = line.split(' ').map(|word| word.parse().unwrap()).collect();
        let id = match numbers[1..].try_into() {
            Ok(bytes) => UniqueId::from_bytes(bytes).unwrap(),
            Err(_) => {
                let id = UniqueId::new(&Settings::new()).unwrap();
                parent.say(id.to_bytes().map(|byte| byte.to_string()).join(" "));
                id
            }
        };
        let options = Options::from_environment().unwrap();
        Self { me: numbers[0].into(), ranks, id, options, parent }
    }

    /// For a rank that is about to die.
    pub fn pass(&self) {
        self.parent.say("passed");
    }

    pub fn join(&self, body: impl FnOnce(&Rank<'_>)) -> Result<Pe> {
        self.join_with(self.options.clone(), body)
    }

    pub fn join_with(&self, options: Options, body: impl FnOnce(&Rank<'_>)) -> Result<Pe> {
        let plan = Plan::new(options)?;
        let pe = Pe::join(plan.config(Some((self.id, self.me, self.ranks)))?)?;
        let told = Arc::new(OnceLock::new());
        let handlers = told.clone();
        let runtime = plan.start(&pe, move |failure| handlers.set(failure.clone()).unwrap())?;
        let block = (pe.heap().allocate(BLOCK, 256)?.addr() - pe.heap().base().addr()) as u64;
        let rank = Rank { runtime: &runtime, me: self.me, told, block };
        rank.barrier();
        body(&rank);
        drop(runtime);
        Ok(pe)
    }
}

impl Rank<'_> {
    pub fn pe(&self) -> &Pe {
        self.runtime.pe()
    }

    pub fn next(&self) -> usize {
        (self.me + 1) % self.pe().size()
    }

    pub fn previous(&self) -> usize {
        (self.me + self.pe().size() - 1) % self.pe().size()
    }

    pub fn kernel(&self, context: usize) -> Kernel<'_> {
        Kernel::new(self.runtime, context).unwrap()
    }

    pub fn barrier(&self) {
        self.runtime.drain().unwrap();
        self.pe().sync(self.pe().world()).unwrap();
    }

    /// An offset in a heap that is host memory.
    pub fn at(&self, offset: u64) -> *mut u8 {
        self.pe().heap().base().wrapping_add(offset as usize)
    }

    pub fn read(&self, offset: u64, len: u64) -> Vec<u8> {
        // SAFETY: tests read only parts of the heap that nothing is writing.
        unsafe { std::slice::from_raw_parts(self.at(offset), len as usize) }.to_vec()
    }

    pub fn write(&self, offset: u64, bytes: &[u8]) {
        // SAFETY: tests write only parts of the heap that nothing is using.
        unsafe { self.at(offset).copy_from(bytes.as_ptr(), bytes.len()) };
    }

    pub fn load(&self, offset: u64) -> u64 {
        // SAFETY: tests name only aligned words of the heap.
        unsafe { AtomicU64::from_ptr(self.at(offset).cast()) }.load(Ordering::Acquire)
    }

    /// Waits for the handler to be told something.
    pub fn failure(&self) -> &Failure {
        eventually("the handler is told", || self.told.get().is_some());
        self.told.get().unwrap()
    }
}

#[track_caller]
pub fn assert_says(text: impl ToString, part: &str) {
    let text = text.to_string();
    assert!(text.contains(part), "{part:?} is not in {text:?}");
}
