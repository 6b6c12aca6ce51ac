//! Measures the rocSHMEM proxy, with a CPU thread in the kernel's place, in turns with
//! `ferrywire bench` on the same work. `proxy [TRANSPORT...]` prints a JSON object for each case.
//!
//! Both move scattered blocks between two processes' allocated memory, and check every byte. The
//! engine's figure is its best over several batch sizes and depths, and the proxy's its best over
//! the stand-in's ways to wait.

use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use ferrywire_rocshmem::stand_in::Kernel;
use ferrywire_rocshmem::{Options, Plan};
use ferrywire_shmem::raw::Pe;
use ferrywire_verify::Pattern;
use serde_json::{Value, json};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const REPEATS: usize = 3;
/// How long each setting is measured.
const MEASURE: Duration = Duration::from_millis(250);
/// A round goes over its blocks again and again for this long, as those of `ferrywire bench` do.
const ROUND: Duration = Duration::from_millis(50);

/// A real kernel that waits for room takes no core, so the stand-in may sleep. It may also yield,
/// which is better if there is a core to spare.
const PAUSES: [fn(); 2] =
    [|| std::thread::sleep(Duration::from_micros(20)), std::thread::yield_now];

struct Case {
    size: u64,
    /// The distance between blocks, as `ferrywire bench` has it.
    stride: u64,
    pool: u64,
    /// The batch sizes that `ferrywire bench` tries.
    batches: &'static str,
}

const CASES: [Case; 2] = [
    Case { size: 8, stride: 128, pool: 32 << 20, batches: "1024,4096" },
    Case { size: 7 << 10, stride: 12 << 10, pool: 128 << 20, batches: "128,2048" },
];

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    if let [flag, case] = &arguments[..]
        && flag == "--rank"
    {
        return rank(&CASES[case.parse::<usize>()?]);
    }
    let transports =
        if arguments.is_empty() { vec!["shm".into(), "tcp".into()] } else { arguments };
    for transport in &transports {
        for (index, case) in CASES.iter().enumerate() {
            let (mut proxy, mut engine) = (Vec::new(), Vec::new());
            for _ in 0..REPEATS {
                proxy.push(through_proxy(transport, index)?);
                engine.push(through_engine(transport, case)?);
            }
            let [proxy, engine] = [proxy, engine].map(median);
            let row = json!({
                "transport": transport, "size": case.size, "proxy_mops": proxy, "bench_mops": engine,
                "proxy_gb_per_s": proxy * case.size as f64 / 1e3, "ratio": proxy / engine,
            });
            println!("{row}");
        }
    }
    Ok(())
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn ferrywire() -> Result<PathBuf> {
    Ok(std::env::current_exe()?.with_file_name("ferrywire"))
}

fn json_from(command: &mut Command) -> Result<Value> {
    let output = command.stderr(Stdio::inherit()).output()?;
    if !output.status.success() {
        return Err(format!("{command:?} failed").into());
    }
    Ok(serde_json::from_slice(&output.stdout)?)
}

/// Millions of blocks a second, here and below.
fn through_engine(transport: &str, case: &Case) -> Result<f64> {
    let mut best = 0_f64;
    for depth in ["1", "4"] {
        let report = json_from(
            Command::new(ferrywire()?)
                .args(["bench", "--json", "--memory", "allocated", "--transport", transport])
                .args(["--size", &case.size.to_string(), "--pool", &case.pool.to_string()])
                .args(["--batch", case.batches, "--depth", depth])
                .args(["--seconds", &MEASURE.as_secs_f64().to_string()]),
        )?;
        let rows = report["results"].as_array().ok_or("the report has no results")?;
        best = rows.iter().filter_map(|row| row["mops"].as_f64()).fold(best, f64::max);
    }
    Ok(best)
}

fn through_proxy(transport: &str, case: usize) -> Result<f64> {
    let report = json_from(
        Command::new(ferrywire()?)
            .args(["run", "-n", "2"])
            .arg(std::env::current_exe()?)
            .args(["--rank", &case.to_string()])
            .envs([("ROCSHMEM_BACKEND", "ro"), ("FERRYWIRE_HEAP", "host")])
            .env("ROCSHMEM_HEAP_SIZE", CASES[case].pool.to_string())
            .env("FERRYWIRE_TRANSPORTS", transport),
    )?;
    Ok(report.as_f64().ok_or("rank 0 gave no figure")?)
}

/// The places of a pool's blocks, in a random order.
fn shuffled(case: &Case, seed: u64) -> Vec<u64> {
    let mut places: Vec<_> = (0..case.pool / case.stride).map(|at| at * case.stride).collect();
    places.sort_by_cached_key(|&place| Pattern::new(seed).word(place));
    places
}

/// Rank 0 puts rounds of blocks, timed from the first post to the end of a quiet. Rank 1 sleeps
/// meanwhile, and then checks and wipes them. Rank 0 prints the best of its median rates.
fn rank(case: &Case) -> Result<()> {
    let plan = Plan::new(Options::from_environment()?)?;
    let pe = Pe::join(plan.config(None)?)?;
    let runtime = plan.start(&pe, |failure| eprintln!("{}", failure.error))?;
    let mut kernel = Kernel::new(&runtime, 0)?;
    let pool = pe.heap().allocate(case.pool as usize, 256)?;
    let start = (pool.addr() - pe.heap().base().addr()) as u64;
    // SAFETY: the pool has this length, and a rank touches it only between barriers.
    let pool = || unsafe { std::slice::from_raw_parts_mut(pool, case.pool as usize) };
    let blocks: Vec<_> = shuffled(case, 1).into_iter().zip(shuffled(case, 2)).collect();
    let (pattern, job) = (Pattern::new(3), pe.job());
    match pe.rank() {
        0 => pattern.fill(0, pool()),
        _ => pool().fill(0),
    }
    let mut rates = PAUSES.map(|_| Vec::new());
    let rounds = PAUSES.len() * MEASURE.div_duration_f64(ROUND) as usize;
    for way in (0..PAUSES.len()).cycle().take(rounds) {
        job.barrier(None)?;
        if pe.rank() == 0 {
            kernel.pause = PAUSES[way];
            let began = Instant::now();
            let put = |&(from, to)| kernel.put(1, start + to, start + from, case.size);
            let (stopped, mut sent) = (|_| "the kernel was stopped", 0);
            while began.elapsed() < ROUND {
                blocks.iter().try_for_each(put).map_err(stopped)?;
                sent += blocks.len();
            }
            kernel.quiet().map_err(stopped)?;
            rates[way].push(sent as f64 / began.elapsed().as_secs_f64() / 1e6);
        }
        job.barrier(None)?;
        for &(from, to) in blocks.iter().filter(|_| pe.rank() == 1) {
            let place = &mut pool()[to as usize..][..case.stride as usize];
            let (block, gap) = place.split_at_mut(case.size as usize);
            if !pattern.matches(from, block) || gap[..64].iter().any(|&byte| byte != 0) {
                return Err(format!("wrong bytes at offset {to}").into());
            }
            block.fill(0);
        }
    }
    if pe.rank() == 0 {
        println!("{}", rates.map(median).into_iter().fold(0.0, f64::max));
    }
    drop(runtime);
    Ok(pe.leave()?)
}
