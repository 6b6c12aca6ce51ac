//! What `ferrywire bench` says of its sockets.

use std::process::Command;

use serde_json::Value;

fn bench(encrypt: bool, flags: &str) -> String {
    let words =
        format!("bench --transport tcp --size 100K --batch 2 --seconds 0.02 --pool 1M {flags}");
    let mut command = Command::new(env!("CARGO_BIN_EXE_ferrywire"));
    command.env("FERRYWIRE_ENCRYPT_LOCAL", "1").env("FERRYWIRE_ENCRYPT", encrypt.to_string());
    let output = command.args(words.split_whitespace()).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn a_row_has_its_flows_and_whether_they_are_encrypted() {
    for (encrypt, line) in
        [(true, "1 flow, encrypted; the cipher"), (false, "1 flow, not encrypted")]
    {
        let row = &serde_json::from_str::<Value>(&bench(encrypt, "--json")).unwrap()["results"][0];
        assert_eq!((&row["flows"], &row["encrypted"]), (&1.into(), &encrypt.into()));
        assert_eq!(row["cipher_gb_per_s"].as_f64().is_some_and(|rate| rate > 0.0), encrypt);
        assert!(bench(encrypt, "").contains(line));
    }
}
