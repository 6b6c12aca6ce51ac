//! NCCL's files of variables.

use ferrywire_host::variables::NcclConf;

use crate::assert_says;

fn read(files: &[&[u8]]) -> NcclConf {
    let folder = tempfile::tempdir().unwrap();
    let mut conf = NcclConf::default();
    for (bytes, number) in files.iter().zip(1..) {
        let file = folder.path().join(format!("{number}.conf"));
        std::fs::write(&file, bytes).unwrap();
        conf.add_file(&file);
    }
    conf
}

fn traffic_class(conf: &NcclConf) -> Option<i64> {
    conf.environment().number("NCCL_IB_TC").unwrap()
}

#[test]
fn a_line_gives_what_it_gives_nccl() {
    for file in [
        &b"NCCL_IB_TC=106"[..],
        b"NCCL_IB_TC=106 # lossless\n",
        b"NCCL_IB_TC= 0x6a\r\nNCCL_DEBUG=INFO\r\n",
        b"# r\xe9seau\nNCCL_IB_TC=106 # r\xe9seau\n",
        b"#NCCL_IB_TC=1\n  # NCCL_IB_TC=2\n\n[section]\n=\nNCCL_IB_TC=106\nNCCL_IB_TC=106\n",
    ] {
        let conf = read(&[file]);
        assert_eq!(traffic_class(&conf), Some(106), "{}", file.escape_ascii());
        assert_eq!([conf.warnings, conf.repeats].concat(), [""; 0], "{}", file.escape_ascii());
    }
}

#[test]
fn the_first_line_and_the_first_file_win() {
    let conf = read(&[b"\nNCCL_IB_TC=1\nNCCL_IB_TC=2\n", b"NCCL_IB_TC=3\nNCCL_IB_SL=99\n"]);
    assert_eq!(traffic_class(&conf), Some(1));
    assert_says(&conf.repeats[0], &["1.conf:3 has no effect", "1.conf:2 comes first"]);
    let error = conf.environment().number("NCCL_IB_SL").unwrap_err();
    assert_says(error, &["NCCL_IB_SL in ", "2.conf:2 is \"99\""]);
    assert_eq!(traffic_class(&read(&[b"NCCL_IB_TC=\nNCCL_IB_TC=2\n"])), None);
}

#[test]
fn what_nccl_does_not_take_as_it_was_meant_is_pointed_out() {
    for (file, cause) in [
        (&b"export NCCL_IB_TC=106"[..], "\"export NCCL_IB_TC\""),
        (b"NCCL_IB_TC = 106", "\"NCCL_IB_TC \""),
        (b"\tNCCL_IB_TC=106", "1.conf:1 has no effect"),
        (b"\xef\xbb\xbfNCCL_IB_TC=106", "feff"),
        (b"\xff\xfeN\0C\0C\0L\0", "UTF-16"),
        (b"NCCL_SOCKET_IFNAME=eth0\r\n", "carriage return"),
    ] {
        let conf = read(&[file]);
        assert_eq!(traffic_class(&conf), None);
        assert_says(conf.warnings.concat(), &[cause]);
    }
}
