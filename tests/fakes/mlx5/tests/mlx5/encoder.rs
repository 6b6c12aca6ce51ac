use std::mem::offset_of;
use std::process::Command;
use std::sync::LazyLock;

use ferrywire_mlx5::{Opcode, Remote, Segment, SendLayout, SendRing};
use ferrywire_transport::verbs::mlx5::{sys, verbs_status};
use ferrywire_transport::verbs::sys::Sge;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

const BLOCKS: usize = 8;
/// Of the doorbell, in bytes. The longest requests do not fit.
const HALF: usize = 192;

pub fn symbol<T: Copy>(name: &str) -> T {
    static LIBRARY: LazyLock<libloading::Library> = LazyLock::new(|| {
        // SAFETY: it is this crate's own library.
        unsafe { libloading::Library::new(ferrywire_test_mlx5::library()) }.unwrap()
    });
    // SAFETY: each caller gives the type that the C source has.
    unsafe { *LIBRARY.get::<T>(name).unwrap() }
}

#[repr(C)]
struct Reference {
    remote_address: u64,
    remote_key: u32,
    queue_pair: u32,
    index: u32,
    kind: u32,
    segments: u32,
    inline_len: u32,
    list: *const Sge,
    bytes: *const u8,
    addend: u64,
    is_fenced: bool,
}

#[repr(C, align(64))]
struct Memory {
    ring: [u8; BLOCKS * 64],
    doorbell: [[u64; HALF / 8]; 2],
    record: u32,
}

/// The memory is leaked, and read only through the pointer.
fn ring(queue_pair: u32, owns_doorbell: bool) -> (SendRing, *mut Memory) {
    let memory =
        Box::into_raw(Box::new(Memory { ring: [0xaa; _], doorbell: [[0; _]; 2], record: 0 }));
    // SAFETY: the memory is new, aligned and never freed.
    unsafe {
        let ring = (&raw mut (*memory).ring).cast();
        let doorbell = (&raw mut (*memory).doorbell).cast();
        let doorbell_record = &raw mut (*memory).record;
        (
            SendRing::new(SendLayout {
                queue_pair,
                ring,
                blocks: BLOCKS as u32,
                doorbell_record,
                doorbell,
                doorbell_stride: HALF as u32,
                owns_doorbell,
            }),
            memory,
        )
    }
}

const LOCAL: Segment = Segment { address: 0x1000, len: 4096, key: 7 };
const REMOTE: Remote = Remote { address: 0x2000, key: 9 };

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::with_cases(2000) })]

    #[test]
    fn requests_have_the_bytes_of_the_headers_helpers(
        queue_pair in 0..1u32 << 24,
        earlier in prop_oneof![0..20u32, 65_530..65_540u32],
        kind in 0..4u32,
        (owns_doorbell, is_alone, is_fenced) in any::<(bool, bool, bool)>(),
        (address, key, addend) in any::<(u64, u32, u64)>(),
        segments in prop::collection::vec((any::<u64>(), 1..u32::MAX >> 1, any::<u32>()), 0..=4),
        mut bytes in prop::collection::vec(any::<u8>(), 0..=220),
    ) {
        let (mut ring, memory) = ring(queue_pair, owns_doorbell);
        let remote = Remote { address, key };
        for _ in 0..earlier {
            ring.push(Opcode::Write, LOCAL, REMOTE);
        }
        let half = usize::from(is_alone && earlier > 0);
        if half == 1 {
            ring.ring();
        }
        let mut segments: Vec<_> = segments.into_iter().map(|(address, len, key)| Segment { address, len, key }).collect();
        let opcode = [Opcode::Write, Opcode::Send, Opcode::Read][kind as usize % 3];
        let index = if kind == 3 {
            segments = vec![Segment { len: 8, ..*segments.first().unwrap_or(&LOCAL) }];
            ring.push_fetch_add(segments[0], remote, addend)
        } else if let [first, rest @ ..] = &segments[..] {
            let index = ring.push(opcode, *first, remote);
            rest.iter().for_each(|&segment| ring.gather(segment));
            index
        } else {
            // SAFETY: the bytes are readable, and fit the ring.
            unsafe { ring.push_inline(opcode, bytes.as_ptr(), bytes.len() as u32, remote) }
        };
        if is_fenced {
            ring.fence();
        }
        ring.ring();
        if !segments.is_empty() {
            bytes.clear();
        }

        let list: Vec<_> = segments.iter().map(|one| Sge { addr: one.address, length: one.len, lkey: one.key }).collect();
        let reference = Reference {
            remote_address: address,
            remote_key: key,
            queue_pair,
            index: earlier,
            kind,
            segments: list.len() as u32,
            inline_len: bytes.len() as u32,
            list: list.as_ptr(),
            bytes: bytes.as_ptr(),
            addend,
            is_fenced,
        };
        let mut wanted = [0u64; 64];
        let encode = symbol::<extern "C" fn(&Reference, &mut [u64; 64]) -> usize>("reference_request");
        let len = encode(&reference, &mut wanted);
        // SAFETY: the ring is not used again.
        let memory = unsafe { Box::from_raw(memory) };
        let found: Vec<_> = memory.ring.iter().cycle().skip(earlier as usize % BLOCKS * 64).take(len).copied().collect();
        prop_assert_eq!(found.clone(), wanted.map(u64::to_ne_bytes).as_flattened()[..len].to_vec());
        prop_assert_eq!(index, earlier as u16);
        let goes_whole = owns_doorbell && (is_alone || earlier == 0) && len <= HALF;
        let (rung, written) = if goes_whole { (len, len.next_multiple_of(64)) } else { (8, 8) };
        let doorbell = memory.doorbell[half].map(u64::to_ne_bytes);
        prop_assert_eq!(&doorbell.as_flattened()[..rung], &found[..rung]);
        prop_assert!(doorbell.as_flattened()[written..].iter().all(|&byte| byte == 0));
        prop_assert_eq!(u32::from_be(memory.record), (earlier + len.div_ceil(64) as u32) & 0xffff);
        prop_assert!(len.div_ceil(64) as u32 <= SendRing::blocks_for(2.max(list.len() as u32), bytes.len() as u32));
    }
}

#[test]
fn a_batch_has_one_doorbell_and_one_completion_and_the_halves_alternate() {
    let (mut ring, memory) = ring(1, true);
    // SAFETY: the memory is leaked, and the ring is not writing meanwhile.
    let look = || unsafe { memory.read() };
    let stack = [1u8; 8];
    ring.push(Opcode::Write, LOCAL, REMOTE);
    // SAFETY: the bytes are readable.
    unsafe { ring.push_inline(Opcode::Write, stack.as_ptr(), 8, REMOTE) };
    ring.push(Opcode::Read, LOCAL, REMOTE);
    assert_eq!((look().doorbell, look().record), ([[0; _]; 2], 0));
    ring.ring();
    assert_eq!([0, 1, 2].map(|block| look().ring[block * 64 + 11]), [0, 0, 8]);
    assert_eq!(
        (look().doorbell.map(|half| half[0] != 0), u32::from_be(look().record)),
        ([true, false], 3)
    );
    ring.push(Opcode::Write, LOCAL, REMOTE);
    ring.ring();
    assert_ne!(look().doorbell[1][0], 0);
}

#[test]
fn structures_and_statuses_match_the_header() {
    use sys::{Cq, Objects, Qp};
    #[rustfmt::skip]
    let ours = [
        size_of::<Qp>(), offset_of!(Qp, dbrec), offset_of!(Qp, sq.buf), offset_of!(Qp, sq.wqe_cnt), offset_of!(Qp, sq.stride),
        offset_of!(Qp, rq.buf), offset_of!(Qp, bf_reg), offset_of!(Qp, bf_size), offset_of!(Qp, comp_mask),
        size_of::<Cq>(), offset_of!(Cq, buf), offset_of!(Cq, dbrec), offset_of!(Cq, cqe_cnt), offset_of!(Cq, cqe_size),
        offset_of!(Cq, cq_uar), offset_of!(Cq, cqn), offset_of!(Cq, comp_mask),
        size_of::<Objects>(), offset_of!(Objects, qp_in), offset_of!(Objects, qp_out), offset_of!(Objects, cq_in),
        offset_of!(Objects, cq_out), sys::OBJ_QP_AND_CQ as usize,
    ];
    // SAFETY: the tables have these lengths.
    let (layout, statuses) = unsafe {
        (
            *symbol::<*const [usize; 23]>("reference_layout"),
            *symbol::<*const [[u32; 2]; 14]>("reference_statuses"),
        )
    };
    // Later headers append kinds of object, which the library reads only when asked for.
    let mut layout = layout;
    layout[17] = layout[17].min(ours[17]);
    assert_eq!(ours, layout);
    for [syndrome, status] in statuses {
        assert_eq!(verbs_status(syndrome as u8), status, "{syndrome:#x}");
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
fn measured_encoding(ring: &mut SendRing, local: &Segment, remote: &Remote) -> u16 {
    ring.push(Opcode::Write, *local, *remote)
}

#[test]
fn writes_take_consecutive_blocks() {
    let (mut ring, _) = ring(1, true);
    for index in 0..1000 {
        assert_eq!(
            measured_encoding(
                &mut ring,
                std::hint::black_box(&LOCAL),
                std::hint::black_box(&REMOTE)
            ),
            index
        );
    }
}

#[test]
fn encoding_a_write_takes_at_most_forty_instructions() {
    let profile = tempfile::NamedTempFile::new().unwrap();
    let run = Command::new("valgrind")
        .args(["--tool=callgrind", "--toggle-collect=measured_encoding"])
        .arg(format!("--callgrind-out-file={}", profile.path().display()))
        .arg(std::env::current_exe().unwrap())
        .args(["--exact", "encoder::writes_take_consecutive_blocks"])
        .output()
        .expect("this test needs valgrind");
    assert!(run.status.success(), "{}", String::from_utf8_lossy(&run.stderr));
    let profile = std::fs::read_to_string(profile.path()).unwrap();
    let total: u64 =
        profile.lines().find_map(|line| line.strip_prefix("totals: ")).unwrap().parse().unwrap();
    println!("{} instructions a write", total / 1000);
    assert!((10_000..=40_000).contains(&total), "{} instructions a write", total / 1000);
}
