//! The runner with cases of this test's own, as any multi-rank test uses it.

use std::time::Duration;

use ferrywire_test_support::process::{Child, PATIENCE, Parent};
use ferrywire_test_support::role;
use ferrywire_verify::report::{Report, Status};
use ferrywire_verify::runner::{self, Case, Observer, Rank, Stop};

use crate::{FERRYWIRE, assert_has};

struct Tell<'a>(&'a Parent);

impl Observer for Tell<'_> {
    fn end(&mut self, report: &Report) {
        self.0.say(report.json());
    }
}

fn case(name: &str, run: fn(&Rank) -> Result<(), Stop>) -> Case<()> {
    Case::new(name, "tcp", move |rank, ()| run(rank))
}

role!(RANK, |parent| {
    let cases = vec![
        case("panics", |rank| {
            assert!(rank.rank() != 2, "first line\n\tsecond \x1b line");
            rank.barrier()
        }),
        case("leaves early", |rank| if rank.rank() == 1 { Ok(()) } else { rank.barrier() }),
        case("two fail", |rank| match rank.rank() {
            0 => rank.barrier(),
            other => Err(Stop::failed(format!("number {other}"))),
        }),
        case("one skips", |rank| match rank.rank() {
            1 => Err(Stop::Skipped("not here".into())),
            _ => rank.barrier(),
        }),
        case("waits in vain", |rank| {
            let engine = rank.job().engine();
            rank.wait("a miracle", |limit| engine.wait_until(Some(limit), || rank.rank() != 1))?;
            rank.barrier()
        }),
        case("gathers", |rank| {
            assert_eq!(rank.all_gather(rank.rank().to_string())?, ["0", "1", "2"]);
            Ok(())
        }),
    ];
    assert!(!runner::run(|_| Ok(cases), Duration::from_secs(2), &mut Tell(parent)).unwrap());
});

#[test]
fn every_way_to_fail_is_reported_and_the_next_case_runs() {
    let mut job = Child::spawn(RANK.command_under(&[FERRYWIRE, "run", "-n", "3", "--"]));
    let report: Report = serde_json::from_str(&job.hear()).unwrap();
    assert!(job.wait(PATIENCE).success());
    let [panics, early, two, skips, waits, gathers] = &report.cases[..] else {
        panic!("{report:?}")
    };
    let here = format!("] {}:", file!());
    assert_has(&panics.message, &["[rank 2]", &here, "first line\n\tsecond \x1b line"]);
    assert_has(
        &early.message,
        &["[rank 1] ended the case without reaching the barrier at", file!()],
    );
    assert_has(&two.message, &["[rank 1]", "number 1", "[rank 2]", "number 2"]);
    assert_has(&waits.message, &["[rank 1]", &here, "waited 2 s for a miracle"]);
    assert_eq!((skips.status, &*skips.message), (Status::Skipped, "not here"));
    assert_eq!(gathers.status, Status::Passed);
    roxmltree::Document::parse(&report.junit("control characters")).unwrap();
}
