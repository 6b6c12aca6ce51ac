//! A transport under test: its settings, environment and size budget.

use std::any::Any;
use std::time::Duration;

/// How regions are made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Memory {
    /// The caller's, through `Engine::register`.
    Registered,
    /// The engine's, through `Engine::allocate`.
    Allocated,
}

/// How much work the cases may ask for.
#[derive(Clone, Copy, Debug)]
pub struct Budget {
    /// The largest single block.
    pub bytes: u64,
    /// The largest batch.
    pub blocks: u64,
    /// How often a race is tried.
    pub rounds: u64,
    /// Connections made and closed while looking for leaks.
    pub cycles: u64,
    /// The engine's `timeout` where a case waits for it to run out.
    pub silence: Duration,
}

impl Budget {
    pub const NATIVE: Self = Self {
        bytes: 4 << 20,
        blocks: 100_000,
        rounds: 200,
        cycles: 30,
        silence: Duration::from_millis(1500),
    };

    /// For the virtual machine, and for slow or lossy links.
    pub const SMALL: Self = Self {
        bytes: 256 << 10,
        blocks: 1000,
        rounds: 16,
        cycles: 4,
        silence: Duration::from_secs(3),
    };
}

type Hook = Box<dyn Fn() -> Box<dyn Any> + Sync>;

pub struct Provider {
    pub(crate) transport: &'static str,
    pub(crate) memory: Memory,
    pub(crate) budget: Option<Budget>,
    /// For the engine that dials, and for the one that accepts.
    pub(crate) settings: [Vec<(String, String)>; 2],
    pub(crate) environment: Vec<(String, String)>,
    pub(crate) hook: Option<Hook>,
    pub(crate) emulated: bool,
    pub(crate) only: Vec<&'static str>,
}

impl Provider {
    pub fn new(transport: &'static str) -> Self {
        Self {
            transport,
            memory: Memory::Registered,
            budget: None,
            settings: Default::default(),
            environment: Vec::new(),
            hook: None,
            emulated: false,
            only: Vec::new(),
        }
    }

    pub fn memory(self, memory: Memory) -> Self {
        Self { memory, ..self }
    }

    pub fn budget(self, budget: Budget) -> Self {
        Self { budget: Some(budget), ..self }
    }

    /// A setting of every engine.
    pub fn set(self, name: &str, value: impl ToString) -> Self {
        let value = value.to_string();
        self.set_each(name, &value, &value)
    }

    /// A setting that differs between the two ends.
    pub fn set_each(mut self, name: &str, first: &str, second: &str) -> Self {
        for (settings, value) in self.settings.iter_mut().zip([first, second]) {
            settings.push((name.into(), value.into()));
        }
        self
    }

    pub fn devices(self, first: &str, second: &str) -> Self {
        self.set_each("devices", first, second)
    }

    /// An environment variable. The cases then run in a child process that has it.
    pub fn env(mut self, name: &str, value: impl ToString) -> Self {
        self.environment.push((name.into(), value.to_string()));
        self
    }

    /// Runs before each test; what it returns is dropped afterwards. No other test of the suites
    /// in this process runs meanwhile, so it may change the network.
    pub fn set_up<Guard: Any>(self, hook: impl Fn() -> Guard + Sync + 'static) -> Self {
        Self { hook: Some(Box::new(move || Box::new(hook()))), ..self }
    }

    /// For a further run of `vm_suite!` with other limits: keeps the cases of these modules.
    pub fn only(self, modules: &[&'static str]) -> Self {
        Self { only: modules.to_vec(), ..self }
    }

    #[doc(hidden)]
    pub fn emulated(self) -> Self {
        Self { emulated: true, budget: self.budget.or(Some(Budget::SMALL)), ..self }
    }
}
