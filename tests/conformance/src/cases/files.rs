//! Files as either side of a transfer.

use ferrywire::{Access, Block, ErrorKind, Region, Then};
use ferrywire_test_support::process::PATIENCE;
use ferrywire_verify::{Landing, Pattern, blank};

use super::endings::await_first_bytes;
use super::{assert_stays_blank, close_patiently};
use crate::{Bed, Pair, Side, finish, kind_of, next_notification, remote, scattered, whole};

/// A blank region of memory, or of a file.
fn region(side: &Side, is_file: bool, len: u64) -> Region {
    if !is_file {
        return side.blank(len);
    }
    let name = ferrywire::secret_name().unwrap();
    let file = tempfile::tempfile().unwrap();
    let region = side.engine.register_file(&name, file, Some(len), Access::ReadWrite).unwrap();
    blank(&region).unwrap();
    region
}

pub fn either_side_or_both_may_be_a_file(bed: &Bed) {
    let Pair { a, b, ab, .. } = bed.pair();
    let (blocks, len) = scattered(1, 40, bed.budget.bytes / 16);
    let total: u64 = blocks.iter().map(|block| block.len).sum();
    for (is_file_here, is_file_there) in [(false, true), (true, false), (true, true)] {
        let [source, back] = [(); 2].map(|()| region(&a, is_file_here, len));
        let (pattern, target) = (Pattern::new(1), region(&b, is_file_there, len));
        pattern.paint(&source).unwrap();
        let (there, lease) = (remote(&ab, &target), b.engine.lease().unwrap());
        assert_eq!(there.is_file(), is_file_there);

        let write = ab.write_then(&source, &there, &blocks, Then::notify(b"in").lease(lease.id()));
        assert!(next_notification(&b).data() == b"in" && lease.wait_timeout(PATIENCE).is_ok());
        for &Block { local, remote, len, .. } in &blocks {
            Landing::new(pattern, local, remote, len).check(&target).unwrap();
        }
        assert_eq!([finish(write), finish(ab.read(&back, &there, &blocks))], [total; 2]);
        for &Block { local, len, .. } in &blocks {
            Landing::new(pattern, local, local, len).check(&back).unwrap();
        }
    }
}

pub fn a_files_transfer_that_is_ended_under_load_lands_no_more(bed: &Bed) {
    let Pair { a, b, ab, .. } = bed.pair();
    let len = bed.budget.bytes / 4;
    let endless = vec![whole(len)[0]; 200_000];
    for is_file_there in [true, false] {
        let (source, target) = (region(&a, !is_file_there, len), region(&b, is_file_there, len));
        Pattern::new(1).paint(&source).unwrap();
        let there = remote(&ab, &target);
        for is_cancelled in [true, false] {
            let lease = b.engine.lease().unwrap();
            let then = Then::nothing().lease(lease.id());
            let write = ab.write_then(&source, &there, &endless, then).unwrap();
            await_first_bytes(&target);
            if is_cancelled {
                write.cancel();
                assert_eq!(write.wait_timeout(PATIENCE).unwrap_err().kind(), ErrorKind::Cancelled);
                blank(&target).unwrap();
            } else {
                close_patiently(|| lease.close());
                blank(&target).unwrap();
                assert_eq!(kind_of(Ok(write)), ErrorKind::Closed);
            }
            assert_stays_blank(bed, &target);
        }
    }
}
