//! Choosing a transport, and making rails and making them again.

use std::net::SocketAddr;

use super::driver::{Driver, FIRST};
use super::fixtures::*;
use crate::error::{Cause, ErrorKind};
use crate::session::{Action, Choice, DialPlan, Fault, Linking};
use crate::wire::control::{Control, Declined, RailId};

fn host(number: u8) -> SocketAddr {
    ([192, 0, 2, number], 7).into()
}

/// A dialling end whose peer has so many addresses.
fn dial(transports: Vec<Choice>, addresses: u8) -> Driver {
    let sockets: Vec<_> = (0..addresses).map(host).collect();
    let plan = DialPlan { offered: sockets.clone(), sockets, devices: None, passed_over: vec![] };
    Driver::new(transports, Some(plan))
}

fn established(driver: &Driver) -> Option<&'static str> {
    driver.actions.iter().find_map(|action| match action {
        Action::Established(name) => Some(*name),
        _ => None,
    })
}

/// Takes the socket that was last asked for.
fn take_dial(driver: &mut Driver) -> Option<(RailId, SocketAddr)> {
    driver.actions.drain(..).rev().find_map(|action| match action {
        Action::Dial { rail, to, .. } => Some((rail, to)),
        _ => None,
    })
}

/// Makes this end's half of the link that was last asked for.
fn offer(driver: &mut Driver) -> Linking {
    let Some(Action::Offer(linking)) = driver.actions.pop() else { panic!("no offer was due") };
    driver.session.handle_offered(linking.clone(), b"offer".into());
    driver.run();
    linking
}

fn declined() -> Declined {
    Declined { is_expected: false, reason: "the port is down".into() }
}

/// Open over sockets and in use, with its second socket asked for.
fn in_use() -> Driver {
    let mut driver = dial(vec![tcp()], 2);
    driver.session.want_all_rails();
    driver.run();
    driver.answer_all();
    driver
}

#[test]
fn a_transport_is_selected_only_after_an_offer_an_answer_and_a_probe() {
    let mut driver = dial(vec![rc(), tcp()], 1);
    let rail = offer(&mut driver).rail;
    let Some(Control::Offer { route, .. }) = driver.told.pop() else { panic!("no offer was sent") };
    assert_eq!((route.local, route.remote), (address(2), address(1)), "as the peer sees it");

    driver.hear(&Control::Answer { rail, answer: Ok(b"answer".into()) });
    assert!(matches!(driver.actions.pop(), Some(Action::Complete(_, bytes)) if bytes == b"answer"));
    let index = driver.session.handle_rail_added(queue_pair(rail, 0)).unwrap();
    driver.run();
    driver.answer(FIRST);
    assert!(driver.told.is_empty());

    driver.answer(index);
    assert!(matches!(driver.told[..], [Control::Joined { .. }, Control::Selected { .. }]));
    assert_eq!(established(&driver), None);
    driver.answer_all();
    assert_eq!(established(&driver), Some("rc"));
}

#[test]
fn a_transport_that_is_declined_or_has_no_ports_gives_way_to_the_next() {
    let mut driver = dial(vec![Choice { remote_ports: Vec::new(), ..rc() }, rc(), tcp()], 1);
    let Linking { rail, transport, .. } = offer(&mut driver);
    assert_eq!(transport, 1);
    driver.hear(&Control::Answer { rail, answer: Err(declined()) });
    driver.answer_all();
    assert_eq!(established(&driver), Some("tcp"));
}

#[test]
fn a_live_peer_that_no_transport_reaches_is_given_up_with_the_reasons() {
    let mut driver = dial(vec![rc()], 1);
    let rail = offer(&mut driver).rail;
    driver.hear(&Control::Answer { rail, answer: Err(declined()) });
    assert!(driver.session.error().is_none(), "the peer may have exited instead");
    driver.answer_all();
    let error = driver.session.error().unwrap();
    assert_eq!((error.kind(), error.cause()), (ErrorKind::Unsupported, Some(Cause::NoPath)));
    assert!(error.to_string().contains("rc: the port is down"), "{error}");
}

#[test]
fn further_sockets_wait_until_the_connection_is_used() {
    let mut driver = dial(vec![tcp()], 2);
    driver.answer_all();
    driver.tick();
    assert_eq!(take_dial(&mut driver), None);
    driver.session.lookup("kv").unwrap();
    driver.run();
    assert_eq!(take_dial(&mut driver), Some((1, host(1))));
}

#[test]
fn a_rail_that_was_not_asked_for_is_dropped() {
    let mut driver = in_use();
    assert_eq!(driver.session.handle_rail_added(socket(9)), None);
    assert!(driver.session.handle_rail_added(socket(1)).is_some());
    assert_eq!(driver.session.handle_rail_added(socket(1)), None);
}

#[test]
fn a_path_that_keeps_failing_waits_twice_as_long_each_time_and_never_reuses_an_id() {
    let mut driver = in_use();
    assert_eq!(take_dial(&mut driver), Some((1, host(1))));
    let waits = [1, 2, 3, 4, 5].map(|rail| {
        driver.session.handle_rail_declined(rail, false, Some(declined()));
        driver.run();
        driver.tick_until(|driver| {
            driver.answer_all();
            take_dial(driver) == Some((rail + 1, host(1)))
        })
    });
    assert_eq!(waits, [1, 2, 4, 8, 16].map(|ticks| TICK * ticks));
}

#[test]
fn a_lost_rail_is_dialled_again_at_once_only_if_its_path_is_not_to_blame() {
    for (fault, ticks) in [(Fault::blameless("a stale key"), 0), (Fault::new("cut"), 1)] {
        let mut driver = in_use();
        let (rail, _) = take_dial(&mut driver).unwrap();
        let index = driver.session.handle_rail_added(socket(rail)).unwrap();
        driver.run();
        driver.answer_all();
        driver.session.handle_rail_failed(index, fault);
        driver.run();
        assert_eq!(driver.tick_until(|driver| take_dial(driver).is_some()), TICK * ticks);
    }
}

#[test]
fn a_new_socket_to_a_silent_peer_replaces_the_old_one_only_if_that_stays_stuck() {
    for (old_one_answers, survivor) in [(false, 1), (true, 0)] {
        let mut driver = dial(vec![tcp()], 1);
        driver.answer_all();
        driver.tick_until(|driver| take_dial(driver) == Some((1, host(0))));
        let spare = driver.session.handle_rail_added(socket(1)).unwrap();
        driver.tick_until(|driver| {
            while driver.answer(spare) || (old_one_answers && driver.answer(FIRST)) {}
            driver.session.rails.iter().count() < 2
        });
        assert!(driver.session.error().is_none());
        assert!(driver.session.rails[driver.session.find_rail(survivor).unwrap()].works_for_data());
    }
}
