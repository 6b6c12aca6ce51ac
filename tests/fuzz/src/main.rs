//! Writes a starting corpus for each target: `fuzz-seeds FOLDER`.

use std::path::PathBuf;
use std::{env, fs, io};

use ferrywire_test_fuzz::{CONTROL, FRAMES, HANDSHAKE};
use ferrywire_test_support::Random;

fn main() -> io::Result<()> {
    let root = env::args_os().nth(1).ok_or(io::Error::other("usage: fuzz-seeds FOLDER"))?;
    for target in [HANDSHAKE, FRAMES, CONTROL] {
        let folder = PathBuf::from(&root).join(target.name);
        fs::create_dir_all(&folder)?;
        for seed in 0..400 {
            fs::write(folder.join(format!("seed-{seed}")), (target.generate)(&mut Random(seed)))?;
        }
    }
    Ok(())
}
