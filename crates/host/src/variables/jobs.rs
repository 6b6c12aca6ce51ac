//! The variables by which the ranks of a job find each other: ours, and those that launchers set.

use super::Grammar::{self, Address, Duration, Number, Text};
use super::{Ecosystem, Variable};
use crate::text::Dialect::Own;

const COUNT: Grammar = Number(Own, 0, u32::MAX as i64);
const DESCRIPTOR: Grammar = Number(Own, 0, i32::MAX as i64);

const FERRYWIRE: &str = "From `ferrywire run`.";
const TORCHRUN: &str = "From `torchrun`.";
const OPEN_MPI: &str = "From Open MPI.";
const PMI: &str = "From PMI launchers.";
const PMIX: &str = "From PMIx launchers.";
const SLURM: &str = "From `srun`.";

pub static JOBS: Ecosystem = Ecosystem {
    reader: "jobs",
    variables: &[
        Variable::new("FERRYWIRE_JOIN_TIMEOUT", Duration, "The wait for ranks: 300 s by default."),
        Variable::new(
            "FERRYWIRE_EXIT_TIMEOUT",
            Duration,
            "The wait for leftover processes after success: 30 s by default.",
        ),
        Variable::new("FERRYWIRE_JOB_ROOT", Address, "Where rank 0 awaits the others.")
            .taking("HOST:PORT"),
        Variable::new(
            "FERRYWIRE_PMIX_LIBRARY",
            Text,
            "The PMIx library: `libpmix.so.2` by default.",
        ),
        Variable::new("FERRYWIRE_RANK", COUNT, FERRYWIRE),
        Variable::new("FERRYWIRE_SIZE", COUNT, FERRYWIRE),
        Variable::new("FERRYWIRE_PMI_FD", DESCRIPTOR, FERRYWIRE),
        Variable::new("RANK", COUNT, TORCHRUN),
        Variable::new("WORLD_SIZE", COUNT, TORCHRUN),
        Variable::new("LOCAL_RANK", COUNT, TORCHRUN),
        Variable::new("LOCAL_WORLD_SIZE", COUNT, TORCHRUN),
        Variable::new("MASTER_ADDR", Address, TORCHRUN),
        Variable::new("MASTER_PORT", Number(Own, 0, 65535), TORCHRUN),
        Variable::new("TORCHELASTIC_RUN_ID", Text, TORCHRUN),
        Variable::new("TORCHELASTIC_RESTART_COUNT", COUNT, TORCHRUN),
        Variable::new("OMPI_COMM_WORLD_RANK", COUNT, OPEN_MPI),
        Variable::new("OMPI_COMM_WORLD_SIZE", COUNT, OPEN_MPI),
        Variable::new("OMPI_COMM_WORLD_LOCAL_RANK", COUNT, OPEN_MPI),
        Variable::new("OMPI_COMM_WORLD_LOCAL_SIZE", COUNT, OPEN_MPI),
        Variable::new("OMPI_MCA_ess_base_jobid", Text, OPEN_MPI),
        Variable::new("PMI_FD", DESCRIPTOR, PMI),
        Variable::new("PMI_PORT", Address, PMI),
        Variable::new("PMI_ID", COUNT, PMI),
        Variable::new("PMI_RANK", COUNT, PMI),
        Variable::new("PMI_SIZE", COUNT, PMI),
        Variable::new("MPI_LOCALRANKID", COUNT, "From MPICH."),
        Variable::new("PMIX_RANK", COUNT, PMIX),
        Variable::new("PMIX_NAMESPACE", Text, PMIX),
        Variable::new("SLURM_PROCID", COUNT, SLURM),
        Variable::new("SLURM_LOCALID", COUNT, SLURM),
        Variable::new("SLURM_STEP_NUM_TASKS", COUNT, SLURM).or(&["SLURM_NTASKS"]),
        Variable::new("SLURM_STEP_NODELIST", Text, SLURM),
        Variable::new("SLURM_JOB_ID", COUNT, SLURM),
        Variable::new("SLURM_STEP_ID", COUNT, SLURM),
    ],
};
