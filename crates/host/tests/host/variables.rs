//! The table of variables, and reading by it.

use std::collections::BTreeSet;
use std::time::Duration;

use ferrywire_host::variables::{self, ENGINE, Environment, Grammar, NCCL, Variable};

use crate::assert_says;

/// Something that the row takes, unless any text will do.
fn sample(variable: &Variable) -> String {
    match variable.grammar {
        Grammar::Number(_, _, most) => most.to_string(),
        Grammar::Choice(names) => names[0].to_uppercase(),
        Grammar::Size(_) | Grammar::HeapSize => "1.5M".into(),
        Grammar::Duration => "5min".into(),
        Grammar::Address => "[::1]:9000".into(),
        Grammar::List | Grammar::Devices(_) => "a,b".into(),
        Grammar::Flag | Grammar::Switch | Grammar::Presence | Grammar::Text => "on".into(),
    }
}

#[test]
fn each_row_has_its_own_name_and_feeds_a_setting_that_exists() {
    let mut names = BTreeSet::new();
    for variable in variables::all() {
        assert!(names.insert(variable.name), "{} has two rows", variable.name);
        assert!(
            variable.setting.is_none_or(|it| ENGINE.feeding(it).is_some()),
            "{}",
            variable.name
        );
    }
    for variable in ENGINE.variables {
        assert_eq!(
            variable.name,
            format!("FERRYWIRE_{}", variable.setting.unwrap().to_uppercase())
        );
    }
}

#[test]
fn every_variable_drops_space_and_quotes_and_is_unset_when_blank() {
    for variable in variables::all() {
        for name in variable.names() {
            let read = |text: &str| Environment::of([(name, text)]).get(variable.name).unwrap();
            let clean = sample(variable);
            assert_eq!(read(&clean).unwrap().source, name);
            for typed in [format!(" {clean}\r\n"), format!("\"{clean}\""), format!("' {clean} ' ")]
            {
                assert_eq!(read(&typed), read(&clean), "{name}={typed:?}");
            }
            for blank in ["", " \r", "\"\"", "' '"] {
                let counts = matches!(variable.grammar, Grammar::Presence);
                assert_eq!(read(blank).is_some(), counts, "{name}={blank:?}");
            }
        }
    }
}

#[test]
fn an_error_names_the_variable_that_was_set() {
    let environment = Environment::of([("NCCL_IB_SL", "3"), ("FLAGCX_IB_SL", "16")]);
    assert_eq!(environment.number("NCCL_IB_SL"), Ok(Some(3)));
    let error = environment.for_flagcx().settings(&NCCL).unwrap_err();
    assert_says(error, &["FLAGCX_IB_SL is \"16\"; it takes a whole number from 0 to 15"]);

    let timeout =
        |text| Environment::of([("FERRYWIRE_TIMEOUT", text)]).duration("FERRYWIRE_TIMEOUT");
    assert_eq!(timeout("2 min"), Ok(Some(Duration::from_secs(120))));
    assert_says(timeout("0").unwrap_err(), &["FERRYWIRE_TIMEOUT is \"0\"", "above 0"]);
}

#[test]
fn a_variable_that_two_parts_read_has_one_meaning() {
    let environment = Environment::of([("NCCL_IB_GID_INDEX", "010")]);
    assert_eq!(environment.number("NCCL_IB_GID_INDEX"), Ok(Some(8)));
    assert_eq!(environment.number("MC_GID_INDEX"), Ok(Some(8)));
}

#[test]
fn nccls_values_at_the_edges_mean_what_they_do_to_nccl() {
    for (name, text, asked) in [
        ("NCCL_IB_GID_INDEX", "-1", None),
        ("NCCL_IB_TIMEOUT", "022", Some(("ack_timeout", "18"))),
        ("NCCL_IB_TIMEOUT", "32", Some(("ack_timeout", "0"))),
        ("NCCL_IB_RETRY_CNT", "13", Some(("retry_count", "7"))),
        ("NCCL_IB_DISABLE", "0", None),
        ("NCCL_IB_DISABLE", "2", Some(("transports", "shm,tcp"))),
    ] {
        let settings = Environment::of([(name, text)]).settings(&NCCL).unwrap();
        assert_eq!(settings.first().map(|it| (it.setting, &*it.value)), asked, "{name}={text}");
    }
}
