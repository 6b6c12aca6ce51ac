use ferrywire_test_support::role;
use ferrywire_verify::Pattern;
use tempfile::NamedTempFile;

use super::*;

const HEADER: &str = r#"{"__metadata__":{"format":"pt"},
    "wte":{"dtype":"F32","shape":[300,1000],"data_offsets":[3,1200003]},
    "empty":{"dtype":"F16","shape":[0],"data_offsets":[3,3]},
    "ödd":{"dtype":"U8","shape":[3],"data_offsets":[0,3]}}  "#;

fn model(data_len: u64) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    let prefix = (HEADER.len() as u64).to_le_bytes();
    let bytes = [&prefix, HEADER.as_bytes(), &Pattern::new(1).bytes(0, data_len)].concat();
    std::fs::write(&file, bytes).unwrap();
    file
}

role!(PULLER, |parent| {
    let outcome = run(Command::Pull { address: parent.hear().unwrap() });
    parent.say(outcome.unwrap_or_else(|error| error.to_string()));
});

fn hand_off(transport: &str, meddle: impl FnOnce(&Region)) -> String {
    let engine = Engine::new(Settings::new().transports(transport)).unwrap();
    meddle(&publish(&engine, model(1_200_003).path()).unwrap());
    PULLER.spawn().ask(engine.address())
}

fn assert_hands_off(transport: &str) {
    let summary = hand_off(transport, |_| {});
    assert!(
        summary.starts_with(&format!("3 tensors, 1200003 bytes, over {transport}")),
        "{summary}"
    );
}

#[test]
fn every_tensor_arrives() {
    assert_hands_off("shm");
    assert_hands_off("tcp");
}

#[test]
#[ignore = "needs the RDMA virtual machine"]
fn every_tensor_arrives_over_rc_in_vm() {
    assert_hands_off("rc");
}

#[test]
fn a_changed_byte_names_its_tensor() {
    let flip = |weights: &Region| {
        weights.write_at(weights.len() - 1, &[ferrywire_verify::FILL]).unwrap();
    };
    assert_eq!(hand_off("shm", flip), "tensor wte differs from the server's");
}

#[test]
fn a_file_that_is_cut_short_or_of_another_kind_is_refused() {
    let fault = |file: &NamedTempFile| safetensors::tensors(file.path()).unwrap_err().to_string();
    let file = model(1000);
    assert!(fault(&file).contains("tensor wte lies outside"));
    for contents in ["", "version https://git-lfs", "\x02\0\0\0\0\0\0\0[]"] {
        std::fs::write(&file, contents).unwrap();
        assert!(fault(&file).starts_with("not a safetensors file"));
    }
}
