"""A collective names the rank that left, on every rank and whatever that rank does next."""

import subprocess
import sys

import pytest
from support import COMMAND, program, run


@pytest.mark.parametrize("leaver", [0, 1, 5])
def test_every_rank_s_barrier_names_the_leaver(leaver, tmp_path):
    code = program(f"""
        import pathlib, signal, time
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        job, folder = ferrywire.Job(), pathlib.Path({str(tmp_path)!r})
        try:
            job.leave() if job.rank == {leaver} else job.barrier()
        except ferrywire.PeerLost as error:
            (folder / str(job.rank)).write_text(str(error))
        # No rank exits, so only the news can end the others' waits.
        while len(list(folder.iterdir())) < job.size:
            time.sleep(0.01)
    """)
    run(COMMAND, "run", "-n", "6", "--", sys.executable, "-c", code)
    for rank in range(6):
        assert f"rank {leaver} was lost: it left" in (tmp_path / str(rank)).read_text()


def test_the_launcher_names_the_rank_that_failed_and_gives_its_status():
    code = program("""
        job = ferrywire.Job()
        sys.exit(7) if job.rank == 2 else job.barrier()
    """)
    command = [COMMAND, "run", "-n", "4", "--", sys.executable, "-c", code]
    for _ in range(6):
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        assert done.returncode == 7 and "rank 2" in done.stderr.splitlines()[-1], done.stderr
