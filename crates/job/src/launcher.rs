//! Tells from the environment which launcher started this process.

use ferrywire_host::variables::Environment;

use super::store::{Alone, Pmi, Pmix, Server, Star, Store};
use super::{Deadline, UniqueId, bad_variable};
use ferrywire::{Result, Settings};
use ferrywire_host::text::join_address;

#[derive(Debug, PartialEq)]
pub enum Launcher {
    None,
    /// PMI-1 on an inherited socket.
    Pmi {
        descriptor: i32,
        rank: usize,
        size: usize,
        server: Server,
    },
    PmiPort {
        address: String,
        id: usize,
    },
    /// With what to fall back on if the library is missing.
    Pmix(Option<Stated>, Server),
    Variables(Stated),
}

/// A job that is described only by environment variables.
#[derive(Debug, PartialEq)]
pub struct Stated {
    pub launcher: &'static str,
    pub rank: usize,
    pub size: usize,
    /// Tells this job from others that run at the same time.
    pub id: String,
    pub root: Root,
    /// The launcher says that some ranks are on other hosts.
    pub spans_hosts: bool,
}

/// Where rank 0 awaits the others.
#[derive(Debug, PartialEq)]
pub enum Root {
    ThisHost,
    At { host: String, port: u16 },
    Invited(UniqueId),
    Unknown,
}

impl Launcher {
    /// Launchers nest and their variables are inherited, so the likeliest innermost goes first.
    pub fn detect(env: &Environment) -> Result<Self> {
        let has = |name| env.typed(name).is_some();
        Ok(if has("TORCHELASTIC_RUN_ID") && has("RANK") {
            Self::Variables(torchrun(env)?)
        } else if has("OMPI_COMM_WORLD_RANK") {
            let stated = open_mpi(env)?;
            if has("PMIX_RANK") {
                Self::Pmix(Some(stated), Server::Other)
            } else {
                Self::Variables(stated)
            }
        } else if has("PMI_FD") {
            pmi(env)?
        } else if let Some((host, port)) = host_and_port(env, "PMI_PORT")? {
            Self::PmiPort { address: join_address(&host, port), id: number(env, "PMI_ID")? }
        } else if has("PMIX_RANK") && has("SLURM_STEP_NODELIST") {
            Self::Pmix(Some(slurm(env)?), Server::Slurm)
        } else if has("PMIX_RANK") {
            Self::Pmix(None, Server::Other)
        } else if has("FERRYWIRE_PMI_FD") {
            let (rank, size) = place(env, "FERRYWIRE_RANK", "FERRYWIRE_SIZE")?;
            let descriptor = number(env, "FERRYWIRE_PMI_FD")?;
            Self::Pmi { descriptor, rank, size, server: Server::Own }
        } else if has("RANK") && has("WORLD_SIZE") {
            Self::Variables(torchrun(env)?)
        } else if has("SLURM_PROCID") && has("SLURM_STEP_NODELIST") {
            // A batch script has a task id too, but is no step: what it runs directly is alone.
            Self::Variables(slurm(env)?)
        } else {
            Self::None
        })
    }

    pub fn place(&self) -> Result<Option<(usize, usize)>> {
        match self {
            Self::None => Ok(None),
            Self::Pmi { rank, size, .. } => Ok(Some((*rank, *size))),
            Self::Pmix(Some(job), _) | Self::Variables(job) => Ok(Some((job.rank, job.size))),
            Self::Pmix(None, server) => {
                let mut pmix = Pmix::open(Pmix::load()?, *server)?;
                pmix.finish();
                Ok(Some(pmix.place()))
            }
            Self::PmiPort { .. } => Err(crate::invalid(
                "with PMI_PORT, a process learns its rank only by joining the job",
            )),
        }
    }

    pub fn open(self, settings: &Settings, deadline: Deadline) -> Result<Box<dyn Store>> {
        Ok(match self {
            Self::None => Box::new(Alone::new("none")),
            Self::Pmi { descriptor, rank, size, server } => {
                Box::new(Pmi::inherit(descriptor, rank, size, server, deadline)?)
            }
            Self::PmiPort { address, id } => Box::new(Pmi::dial(&address, id, deadline)?),
            Self::Pmix(stated, server) => match (Pmix::load(), stated) {
                (Ok(library), _) => Box::new(Pmix::open(library, server)?),
                (Err(error), Some(stated)) if stated.root != Root::Unknown => {
                    tracing::info!("using the launcher's variables: {error}");
                    return Self::Variables(stated).open(settings, deadline);
                }
                (Err(error), _) => return Err(error),
            },
            Self::Variables(stated) if stated.size == 1 => Box::new(Alone::new(stated.launcher)),
            Self::Variables(stated) => Box::new(Star::meet(&stated, settings, deadline)?),
        })
    }
}

/// The store of a job that has a unique id instead of a launcher.
pub fn open_invited(
    id: UniqueId,
    rank: usize,
    size: usize,
    settings: &Settings,
    deadline: Deadline,
) -> Result<Box<dyn Store>> {
    const NAME: &str = "unique id";
    if rank >= size || size > i32::MAX as usize {
        // A front end's negative numbers are shown as it was given them.
        let (rank, size) = (rank as isize, size as isize);
        return Err(crate::invalid(format!("there is no rank {rank} in a job of {size}")));
    }
    if size == 1 {
        return Ok(Box::new(Alone::new(NAME)));
    }
    let root = Root::Invited(id);
    let job = Stated { launcher: NAME, rank, size, id: String::new(), root, spans_hosts: false };
    Ok(Box::new(Star::meet(&job, settings, deadline)?))
}

fn pmi(env: &Environment) -> Result<Launcher> {
    let (rank, size) = place(env, "PMI_RANK", "PMI_SIZE")?;
    let has = |name| env.typed(name).is_some();
    // Hydra starts its proxies with srun, so its ranks have Slurm's variables too.
    let is_slurm = has("SLURM_PROCID") && !has("MPI_LOCALRANKID");
    // Slurm's socket serves one client in a task's life. That is left to an MPI library, which
    // may not even be loaded yet.
    if is_slurm
        && has("SLURM_STEP_NODELIST")
        && env.number("SLURM_STEP_NUM_TASKS").map_err(bad_variable)? == Some(size as i64)
    {
        return Ok(Launcher::Variables(slurm(env)?));
    }
    let server = if is_slurm { Server::Slurm } else { Server::Other };
    Ok(Launcher::Pmi { descriptor: number(env, "PMI_FD")?, rank, size, server })
}

fn torchrun(env: &Environment) -> Result<Stated> {
    let (rank, size) = place(env, "RANK", "WORLD_SIZE")?;
    let one_host =
        env.number("LOCAL_WORLD_SIZE").map_err(bad_variable)?.map(|local| local as usize >= size);
    let root = root(env, one_host, || master(env, one_host))?;
    // Each host counts its own restarts, and one that joins later starts from 0.
    let restarts = env.text("TORCHELASTIC_RESTART_COUNT").filter(|_| one_host == Some(true));
    let id = [env.text("TORCHELASTIC_RUN_ID"), restarts, env.text("MASTER_PORT")];
    let id = id.map(Option::unwrap_or_default).join("/");
    Ok(Stated { launcher: "torchrun", rank, size, id, root, spans_hosts: one_host == Some(false) })
}

fn open_mpi(env: &Environment) -> Result<Stated> {
    let (rank, size) = place(env, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")?;
    let one_host = env
        .number("OMPI_COMM_WORLD_LOCAL_SIZE")
        .map_err(bad_variable)?
        .map(|local| local as usize >= size);
    let root = root(env, one_host, || master(env, one_host))?;
    let id = joined(env, ["PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"]);
    Ok(Stated { launcher: "Open MPI", rank, size, id, root, spans_hosts: one_host == Some(false) })
}

fn slurm(env: &Environment) -> Result<Stated> {
    let (rank, size) = place(env, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS")?;
    let nodes = env.text("SLURM_STEP_NODELIST").unwrap_or_default();
    let first = first_node(&nodes).and_then(|name| ferrywire_host::text::address(&name));
    let (host, _) = first.ok_or_else(|| {
        crate::invalid(format!("SLURM_STEP_NODELIST is no list of hosts: {nodes:?}"))
    })?;
    let spans_hosts = host != nodes;
    let root = root(env, Some(!spans_hosts), || {
        // Below the ephemeral ports, and different for jobs and steps that are close in time.
        let job: u64 = number(env, "SLURM_JOB_ID")?;
        let step: u64 = number(env, "SLURM_STEP_ID")?;
        let slot = (job * 61 + step) % 9000;
        Ok(Root::At { host, port: 20_000 + slot as u16 })
    })?;
    let id = joined(env, ["SLURM_JOB_ID", "SLURM_STEP_ID"]);
    Ok(Stated { launcher: "Slurm", rank, size, id, root, spans_hosts })
}

/// `one_host` is `None` if the launcher does not say.
fn root(
    env: &Environment,
    one_host: Option<bool>,
    usual: impl FnOnce() -> Result<Root>,
) -> Result<Root> {
    match host_and_port(env, "FERRYWIRE_JOB_ROOT")? {
        Some((host, port)) => Ok(Root::At { host, port }),
        None if one_host == Some(true) => Ok(Root::ThisHost),
        None => usual(),
    }
}

/// The port beside `MASTER_PORT`, which is torch's own.
fn master(env: &Environment, one_host: Option<bool>) -> Result<Root> {
    let Some((host, _)) = env.address("MASTER_ADDR").map_err(bad_variable)? else {
        return Ok(Root::Unknown);
    };
    if one_host.is_none() && is_loopback(&host) {
        return Ok(Root::ThisHost);
    }
    let port: u16 = number(env, "MASTER_PORT")?;
    Ok(Root::At { host, port: port.checked_add(1).unwrap_or(u16::MAX - 1) })
}

fn host_and_port(env: &Environment, name: &str) -> Result<Option<(String, u16)>> {
    match env.address(name).map_err(bad_variable)? {
        None => Ok(None),
        Some((host, Some(port @ 1..))) => Ok(Some((host, port))),
        Some(_) => {
            let text = env.text(name).unwrap_or_default();
            Err(crate::invalid(format!("{name} is {text:?}; it takes HOST:PORT")))
        }
    }
}

pub fn is_loopback(host: &str) -> bool {
    host.eq_ignore_ascii_case("localhost")
        || host.parse().is_ok_and(|ip: std::net::IpAddr| ip.is_loopback())
}

/// `gpu[007-009,012]-ib,login` gives `gpu007-ib`.
fn first_node(list: &str) -> Option<String> {
    let mut name = String::new();
    let mut rest = list;
    loop {
        let (plain, tail) = rest.split_at(rest.find(['[', ',']).unwrap_or(rest.len()));
        name += plain;
        let Some(tail) = tail.strip_prefix('[') else { return (!name.is_empty()).then_some(name) };
        let (ranges, after) = tail.split_once(']')?;
        name += ranges.split([',', '-']).next()?;
        rest = after;
    }
}

fn place(env: &Environment, rank_name: &str, size_name: &str) -> Result<(usize, usize)> {
    let (rank, size) = (number(env, rank_name)?, number(env, size_name)?);
    if rank >= size {
        let size_name = env.typed(size_name).map(|typed| typed.source).unwrap_or_default();
        return Err(crate::invalid(format!(
            "{rank_name} ({rank}) is not below {size_name} ({size})"
        )));
    }
    Ok((rank, size))
}

/// `T` holds the whole range of the variable's row.
fn number<T: TryFrom<i64>>(env: &Environment, name: &str) -> Result<T> {
    let number = env.number(name).map_err(bad_variable)?.and_then(|number| number.try_into().ok());
    number.ok_or_else(|| crate::invalid(format!("the launcher did not set {name}")))
}

fn joined(env: &Environment, names: [&str; 2]) -> String {
    names.map(|name| env.text(name).unwrap_or_default()).join("/")
}

#[cfg(test)]
mod tests {
    use super::*;

    const STEP: &str = "SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=4 SLURM_JOB_ID=10 SLURM_STEP_ID=2 \
                        SLURM_STEP_NODELIST=gpu[007-009],login";

    fn detect(variables: &str) -> Result<Launcher> {
        // Reversed, so that a name's first value wins.
        let pairs = variables.split(' ').rev().filter_map(|pair| pair.split_once('='));
        Launcher::detect(&Environment::of(pairs))
    }

    fn stated(variables: &str) -> Stated {
        match detect(variables) {
            Ok(Launcher::Variables(stated)) => stated,
            other => panic!("{other:?}"),
        }
    }

    fn root_of(variables: &str) -> Root {
        stated(variables).root
    }

    #[test]
    fn hosts_that_count_different_restarts_are_in_one_job() {
        let id = |local, restarts| {
            let torch = "TORCHELASTIC_RUN_ID=x RANK=0 WORLD_SIZE=2 MASTER_ADDR=head MASTER_PORT=1";
            stated(&format!(
                "{torch} LOCAL_WORLD_SIZE={local} TORCHELASTIC_RESTART_COUNT={restarts}"
            ))
            .id
        };
        assert_eq!(id(1, 0), id(1, 3));
        assert_ne!(id(2, 0), id(2, 3));
    }

    #[test]
    fn slurm_s_socket_is_left_alone_but_not_hydra_s_within_a_step() {
        let pmi = format!("{STEP} PMI_FD=5 PMI_RANK=1 PMI_SIZE=4");
        assert_eq!(stated(&pmi).launcher, "Slurm");
        let hydra = Launcher::Pmi { descriptor: 5, rank: 1, size: 4, server: Server::Other };
        assert_eq!(detect(&format!("{pmi} MPI_LOCALRANKID=0")).unwrap(), hydra);
    }

    #[test]
    fn variables_are_read_as_typed() {
        let typed = "RANK='1' WORLD_SIZE=\"2\" MASTER_ADDR=\"head\"\r MASTER_PORT=\t7 PMI_FD= \
                     FERRYWIRE_JOB_ROOT='' LOCAL_WORLD_SIZE=";
        assert_eq!(stated(typed), stated("RANK=1 WORLD_SIZE=2 MASTER_ADDR=head MASTER_PORT=7"));
    }

    #[test]
    fn the_innermost_launcher_wins() {
        let place = |inner| detect(&format!("{STEP} {inner}")).unwrap().place().unwrap();
        assert_eq!(place(""), Some((1, 4)));
        assert_eq!(place("PMI_FD=5 PMI_RANK=2 PMI_SIZE=6 PMIX_RANK=1"), Some((2, 6)));
        assert_eq!(place("OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=7 PMI_FD=5"), Some((3, 7)));
        assert_eq!(place("TORCHELASTIC_RUN_ID=x RANK=4 WORLD_SIZE=8 PMI_FD=5"), Some((4, 8)));
        assert_eq!(place("FERRYWIRE_PMI_FD=9 FERRYWIRE_RANK=0 FERRYWIRE_SIZE=2"), Some((0, 2)));
    }

    #[test]
    fn a_batch_script_is_no_job() {
        assert_eq!(detect("SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_JOB_ID=1").unwrap(), Launcher::None);
    }

    #[test]
    fn only_a_job_across_hosts_meets_on_a_port() {
        let at = |host: &str, port| Root::At { host: host.into(), port };
        let torch = "RANK=0 WORLD_SIZE=2 MASTER_PORT=29500 MASTER_ADDR";
        assert_eq!(root_of(&format!("{torch}=head")), at("head", 29501));
        assert_eq!(root_of(&format!("{torch}=head LOCAL_WORLD_SIZE=2")), Root::ThisHost);
        assert_eq!(root_of(&format!("{torch}=::1")), Root::ThisHost);
        assert_eq!(root_of(&format!("{torch}=head FERRYWIRE_JOB_ROOT=ib0:7")), at("ib0", 7));
        assert_eq!(
            root_of(&format!("{torch}=localhost LOCAL_WORLD_SIZE=1")),
            at("localhost", 29501)
        );
        assert_eq!(root_of(STEP), at("gpu007", 20_612));
        assert_eq!(root_of(&format!("SLURM_STEP_NODELIST=gpu1 {STEP}")), Root::ThisHost);
    }

    #[test]
    fn a_bad_variable_is_named() {
        for (variables, name) in [
            ("RANK=x WORLD_SIZE=2", "RANK is"),
            ("RANK=2 WORLD_SIZE=2", "not below WORLD_SIZE"),
            ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=a\x1b[2J", r#"MASTER_ADDR is "a\u{1b}[2J""#),
            ("SLURM_PROCID=2 SLURM_NTASKS=2 SLURM_STEP_NODELIST=a", "below SLURM_NTASKS"),
            ("PMI_FD=4 PMI_RANK=0", "PMI_SIZE"),
            ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=head MASTER_PORT=70000", "MASTER_PORT"),
            ("RANK=0 WORLD_SIZE=2 FERRYWIRE_JOB_ROOT=head", "FERRYWIRE_JOB_ROOT"),
        ] {
            assert!(detect(variables).unwrap_err().to_string().contains(name), "{variables}");
        }
    }

    proptest::proptest! {
        #[test]
        fn the_first_node_takes_each_range_s_first_number(
            stem in "[a-z]{1,4}", first in "[0-9]{1,3}", more in "([-,][0-9]{1,3}){0,3}", junk in ".*",
        ) {
            let list = format!("{stem}[{first}{more}]-r[{first}{more}],{junk}");
            assert_eq!(first_node(&list), Some(format!("{stem}{first}-r{first}")));
            first_node(&junk);
        }
    }
}
