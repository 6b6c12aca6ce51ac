//! An engine in a child process, which a test drives, freezes and kills.

mod forks;
mod orders;
mod stream;

use ferrywire_test_support::process::{Child, Role};

use crate::{Census, Memory};

const ACTOR_VARIABLE: &str = "CONFORMANCE_ACTOR";

/// Starts actors. Each is the current test, started again.
#[derive(Clone, Copy)]
pub struct Stage {
    role: Role,
}

/// The [`Stage`] of the test function `$test`. It must be that function's first statement.
#[macro_export]
macro_rules! stage {
    ($test:ident) => {{
        let _: fn() = $test;
        $crate::Stage::enter(concat!(module_path!(), "::", stringify!($test)))
    }};
}

impl Stage {
    /// `test` is the running test's full path. In an actor this takes orders and never returns.
    pub fn enter(test: &'static str) -> Self {
        let role = Role::new(test);
        if std::env::var_os(ACTOR_VARIABLE).is_some() {
            role.play(orders::obey);
            std::process::exit(0);
        }
        Self { role }
    }

    /// `wrapper` is a command that `exec`s its arguments, or empty.
    pub fn actor(self, wrapper: &[&str], settings: &[(&str, &str)], memory: Memory) -> Actor {
        let mut command = self.role.command_under(wrapper);
        command.env(ACTOR_VARIABLE, "1");
        let mut process = Child::spawn(command);
        let settings: String = settings.iter().map(|(k, v)| format!("\t{k}\t{v}")).collect();
        let address = process.ask(format!("{memory:?}{settings}"));
        Actor { process, address }
    }
}

/// Orders that need a peer use the one made by the latest [`Self::connect`].
pub struct Actor {
    pub process: Child,
    pub address: String,
}

impl Actor {
    pub fn census(&self) -> Census {
        Census::of(self.process.id())
    }

    /// Makes a writable region that holds only the fill.
    #[track_caller]
    pub fn blank(&mut self, name: &str, len: u64) {
        self.order(&["blank", name, &len.to_string()]);
    }

    /// Whether that region still holds only the fill.
    #[track_caller]
    pub fn is_blank(&mut self, name: &str) -> bool {
        self.order(&["is-blank", name]) == "true"
    }

    /// Checks that the whole region holds the pattern of `seed`.
    #[track_caller]
    pub fn check(&mut self, name: &str, seed: u64) {
        self.order(&["check", name, &seed.to_string()]);
    }

    /// Gives the transport that the connection took.
    #[track_caller]
    pub fn connect(&mut self, address: &str) -> String {
        self.order(&["connect", address])
    }

    /// Writes the peer's whole region and reads it back.
    #[track_caller]
    pub fn round_trip(&mut self, region: &str) {
        self.order(&["round-trip", region]);
    }

    /// Connects, writes `region` and closes, `count` times.
    #[track_caller]
    pub fn cycle(&mut self, address: &str, region: &str, count: u64) {
        self.order(&["cycle", address, region, &count.to_string()]);
    }

    /// Starts writing the peer's whole region over and over, and returns once some has landed.
    #[track_caller]
    pub fn flood(&mut self, region: &str) {
        self.order(&["flood", region]);
    }

    /// Waits for the flood to fail, and gives the error as "Kind: message".
    #[track_caller]
    pub fn flood_error(&mut self) -> String {
        self.order(&["flood-error"])
    }

    /// The number of open peers.
    #[track_caller]
    pub fn peers(&mut self) -> usize {
        self.order(&["peers"]).parse().unwrap()
    }

    /// Gives the answer to an order that must succeed. `orders.rs` lists them.
    #[track_caller]
    pub fn order(&mut self, words: &[&str]) -> String {
        match self.try_order(words) {
            Ok(answer) => answer,
            Err(error) => panic!("the actor failed to {words:?}: {error}"),
        }
    }

    /// An error is given as "Kind: message".
    #[track_caller]
    pub fn try_order(&mut self, words: &[&str]) -> Result<String, String> {
        self.process.say(words.join("\t"));
        self.answer()
    }

    /// The answer to an order sent with `process.say`, as tab-separated words.
    #[track_caller]
    pub fn answer(&mut self) -> Result<String, String> {
        let answer = self.process.hear();
        answer.strip_prefix("ok ").map(str::to_owned).ok_or(answer)
    }
}
