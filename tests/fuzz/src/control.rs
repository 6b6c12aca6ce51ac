//! Any control messages, in whole frames.

use ferrywire_test_support::Random;
use ferrywire_transport::PortPair;

use crate::memory::LEN;
use crate::network::{KEY, OURS, THEIRS, address, ports};
use crate::script::{CONTROL_STEPS, Script, Step, play};
use crate::{encode, number};

// The variants on the wire.
const REGION: u8 = 0;
const REVOKE: u8 = 1;
const RELEASED: u8 = 2;
const LOOKUP: u8 = 3;
const FOUND: u8 = 4;
const LIST: u8 = 5;
const NAMES: u8 = 6;
const ANNOUNCE: u8 = 7;
const RETRACT: u8 = 8;
const FINISH: u8 = 9;
const CREDIT: u8 = 10;
const OFFER: u8 = 11;
const ANSWER: u8 = 12;
const JOINED: u8 = 13;
const FENCE: u8 = 14;
const SELECTED: u8 = 15;
const ASK_PORTS: u8 = 16;
const PORTS: u8 = 17;
const ASK_FLOWS: u8 = 22;
const ASK_PAIR: u8 = 23;
const WIDEN: u8 = 24;
const WIDENED: u8 = 25;
const CLAIM: u8 = 26;
const GRANT: u8 = 27;
const RECALL: u8 = 28;
const SETTLE: u8 = 29;

/// The number of a connection's first claim, by which its frames name its first region.
pub const FIRST_ALIAS: u64 = 1 << 63;

pub fn run(input: &[u8]) -> bool {
    play(input, CONTROL_STEPS)
}

pub fn generate(random: &mut Random) -> Vec<u8> {
    Script::generate(random, send)
}

/// The id that an answer to this message would repeat.
pub(crate) fn id_in(message: &[u8]) -> Option<&[u8]> {
    let (&variant, fields) = message.split_first()?;
    let rest = match variant {
        LOOKUP | LIST | ANNOUNCE => postcard::take_from_bytes::<(u64, u64)>(fields).ok()?.1,
        OFFER => postcard::take_from_bytes::<u32>(fields).ok()?.1,
        _ => return None,
    };
    Some(&fields[..fields.len() - rest.len()])
}

pub(crate) fn answers(answer: u8, question: u8) -> bool {
    [(FOUND, LOOKUP), (NAMES, LIST), (FINISH, ANNOUNCE), (ANSWER, OFFER)]
        .contains(&(answer, question))
}

/// A claim of the lease with this name. `rest` is its regions, and how it bypasses their owner.
pub(crate) fn claim(alias: u8, lease: &[u8; 16], rest: &[u8]) -> Vec<u8> {
    [&encode((CLAIM, FIRST_ALIAS + u64::from(alias), lease)), rest].concat()
}

pub fn settlement(claim: u64, moved: Option<u64>) -> Vec<u8> {
    encode((SETTLE, claim, moved))
}

pub(crate) fn send(script: &mut Script, random: &mut Random, cable: u8) {
    let region = number(random, 4);
    let rail = number(random, 6) as u32;
    let id = (number(random, 3), number(random, 3));
    let name = random.pick(&["writable", "read-only", "local", "landing", "theirs", ""]);
    let transport = random.pick(&["rc", "rc", "tcp", "shm"]);
    let yes = random.percent(50);
    let len = number(random, 2 * LEN as u64);
    let claim = FIRST_ALIAS + random.pick(&[0, 0, 2, 4, 8]);
    let variant = random.pick(&(REGION..=PORTS).chain(ASK_FLOWS..=SETTLE).collect::<Vec<_>>());
    let fields = match variant {
        REGION => {
            let key = random.pick(&[None, Some(KEY), Some(b"")]);
            let ticket = random.percent(20).then_some((rail, KEY));
            let distances = vec![random.below(3) as u8; random.below(4)];
            encode((region, name, len, yes, number(random, 2) as u8, key, distances, ticket))
        }
        REVOKE | RELEASED | WIDEN => encode(region),
        LOOKUP | LIST => encode((id, name)),
        FOUND => encode(random.percent(80).then_some(region)),
        NAMES => encode(vec![name; random.below(3)]),
        ANNOUNCE => encode((id, number(random, 3), region, number(random, 64), len / 4)),
        RETRACT => encode(id),
        FINISH => encode(yes),
        CREDIT => encode((len, number(random, 1 << 20))),
        OFFER => {
            let [local_port, remote_port] = [2, 2].map(|ports| number(random, ports) as usize);
            let (local, remote) = (address(OURS, local_port), address(THEIRS, remote_port));
            let route = PortPair { local_port, local, remote_port, remote, lane: yes.into() };
            encode((rail, transport, route, ""))
        }
        ANSWER => encode(if yes { Ok("") } else { Err((random.percent(50), "no")) }),
        JOINED => encode((rail, number(random, 4) as u16)),
        FENCE => encode((rail, yes)),
        // An established connection ends on it.
        SELECTED if random.percent(80) => return,
        SELECTED => encode(transport),
        ASK_PORTS => Vec::new(),
        ASK_FLOWS => encode(number(random, 20) as u8),
        ASK_PAIR => encode((number(random, 2), number(random, 2))),
        WIDENED => {
            let distances = vec![random.pick(&[0u8, 1, u8::MAX]); random.below(4)];
            encode((region, yes.then_some((random.pick(&[KEY, b""]), distances))))
        }
        CLAIM => {
            let regions: Vec<_> = (0..random.below(3)).map(|_| number(random, 4)).collect();
            let (alias, lease) = (random.pick(&[4u8, 8, 200]), random.below(4) as u8);
            let fields = encode((alias, lease, regions, yes, random.percent(20)));
            return script.push(Step::Claim, cable, &fields);
        }
        GRANT | RECALL => encode(claim),
        SETTLE => encode((claim, yes.then_some(len))),
        _ => {
            let mut ports = ports(THEIRS);
            ports.truncate(random.below(3));
            if yes {
                ports.iter_mut().for_each(|port| port.name = "192.0.2.3:1".into());
            }
            encode(ports)
        }
    };
    match variant {
        FOUND | NAMES | FINISH | ANSWER => {
            script.push(Step::Reply, cable, &[&[variant, 0], &fields[..]].concat())
        }
        _ => script.push(Step::Control, cable, &[&[variant], &fields[..]].concat()),
    }
}
