//! Every setting, and the one place that reads `FERRYWIRE_*` variables for the engine.

use std::collections::BTreeMap;
use std::fmt;
use std::net::SocketAddr;
use std::time::Duration;

use ferrywire_host::variables::{ENGINE, Environment, Fallback, Sources, Value};
use ferrywire_host::{DeviceList, text, unquote};
use ferrywire_transport::shm::SocketDir;
use ferrywire_transport::{self as transport, Options};
use tracing::level_filters::LevelFilter;

use crate::error::{Error, Result};
use crate::text::resolve;

/// Longer limits are cut to this, so that adding one to the time cannot overflow.
pub(crate) const FOR_EVER: Duration = Duration::from_secs(365 * 86_400);

/// How an [`Engine`](crate::Engine) is set up.
///
/// A setting that is not given here comes from its variable, such as `FERRYWIRE_TIMEOUT`, or has
/// its default. [`Engine::new`](crate::Engine::new) checks them all.
#[derive(Clone, Default)]
#[must_use]
pub struct Settings {
    given: BTreeMap<String, Entry>,
    fallbacks: BTreeMap<String, Entry>,
}

#[derive(Clone)]
struct Entry {
    text: String,
    source: Option<String>,
}

/// Settings that have been checked.
pub(crate) struct Config {
    pub listen: Vec<(String, u16)>,
    pub advertise: Option<(String, Option<u16>)>,
    /// `None` is the automatic choice.
    pub transports: Option<Vec<&'static str>>,
    pub token: Option<String>,
    pub insecure: bool,
    pub encrypt: bool,
    pub encrypt_local: bool,
    pub timeout: Duration,
    pub workers: usize,
    pub options: Options,
}

impl Config {
    /// Any address but loopback needs a token, or the caller's word that none is wanted.
    pub fn check_exposure(&self, address: SocketAddr) -> Result<()> {
        if !address.ip().to_canonical().is_loopback() && self.token.is_none() && !self.insecure {
            return Err(Error::invalid(format!(
                "listening on {address} lets other hosts read and write this engine's regions: give a token \
                 (FERRYWIRE_TOKEN), or set insecure (FERRYWIRE_INSECURE=1) to admit anyone"
            )));
        }
        Ok(())
    }
}

impl Settings {
    /// The defaults: loopback, any free port, the fastest transport that works.
    pub fn new() -> Self {
        Self::default()
    }

    /// Where to listen. Several addresses, separated by commas, or a wildcard give TCP several
    /// rails. Any address but loopback needs [`token`](Self::token) or [`insecure`](Self::insecure).
    pub fn listen(self, address: &str) -> Self {
        self.set("listen", address)
    }

    /// The `host` or `host:port` by which peers reach this engine, where that is not what it binds.
    pub fn advertise(self, address: &str) -> Self {
        self.set("advertise", address)
    }

    /// The transports to try, in order, such as `"shm,rc"`. No other is ever used.
    pub fn transports(self, list: &str) -> Self {
        self.set("transports", list)
    }

    /// A directory that containers on one host share, so that they can use `shm`. The default is
    /// `/dev/shm`, and `"off"` is none.
    pub fn socket_dir(self, path: &str) -> Self {
        self.set("socket_dir", path)
    }

    /// The RDMA devices to use, by exact name, such as `"mlx5_0,mlx5_1:1"` or `"^mlx5_2"`.
    pub fn devices(self, list: &str) -> Self {
        self.set("devices", list)
    }

    /// The secret that peers must share. It is never sent.
    pub fn token(self, token: &str) -> Self {
        self.set("token", token)
    }

    /// Allows listening beyond loopback with no token, open to anyone who can reach the port.
    pub fn insecure(self, yes: bool) -> Self {
        self.set("insecure", yes)
    }

    /// Whether sockets between hosts are encrypted and signed, as they are by default. Both ends
    /// must agree. What a NIC carries by RDMA is never encrypted.
    pub fn encrypt(self, on: bool) -> Self {
        self.set("encrypt", on)
    }

    /// How long a peer may be silent before it is lost. The default is 10 seconds.
    pub fn timeout(self, limit: Duration) -> Self {
        self.set("timeout", limit.as_secs_f64())
    }

    /// Whether this engine takes notifications. If not, it posts no RDMA receives.
    pub fn notifications(self, on: bool) -> Self {
        self.set("notifications", on)
    }

    /// Sets any setting by name, with the value that its variable would have.
    pub fn set(mut self, name: &str, value: impl ToString) -> Self {
        self.given.insert(name.to_owned(), Entry { text: value.to_string(), source: None });
        self
    }

    /// As [`set`](Self::set), for a value that errors should blame on `source`, such as a flag.
    pub fn set_from(mut self, name: &str, value: impl ToString, source: &str) -> Self {
        let entry = Entry { text: value.to_string(), source: Some(source.to_owned()) };
        self.given.insert(name.to_owned(), entry);
        self
    }

    /// As [`set`](Self::set), but the setting's own variable wins.
    pub fn fallback(mut self, name: &str, value: impl ToString) -> Self {
        self.fallbacks.insert(name.to_owned(), Entry { text: value.to_string(), source: None });
        self
    }

    /// A fallback that errors blame on `source`: the variable or argument that the user set.
    pub fn fallback_from(mut self, name: &str, value: impl ToString, source: &str) -> Self {
        let entry = Entry { text: value.to_string(), source: Some(source.to_owned()) };
        self.fallbacks.insert(name.to_owned(), entry);
        self
    }

    /// Takes what another project's variables ask for, as fallbacks.
    #[doc(hidden)]
    pub fn fallbacks(self, all: impl IntoIterator<Item = Fallback>) -> Self {
        all.into_iter().fold(self, |this, it| this.fallback_from(it.setting, it.value, &it.source))
    }

    /// The setting's text in force, unchecked, without space and quotes. Blank counts as not set.
    pub fn value(&self, name: &str) -> Option<String> {
        self.entry(name).map(|entry| unquote(&entry.text).to_owned())
    }

    /// The variable or flag that the value in force came from. An argument has none.
    pub fn source(&self, name: &str) -> Option<String> {
        self.entry(name)?.source
    }

    /// Whether [`insecure`](Self::insecure) is in force. It fails if any setting is wrong.
    pub fn is_insecure(&self) -> Result<bool> {
        Ok(self.check()?.insecure)
    }

    /// Whether [`encrypt`](Self::encrypt) is in force. It fails if that setting is wrong.
    pub fn encrypts(&self) -> Result<bool> {
        Ok(self.read("encrypt", Value::flag)?.unwrap_or(true))
    }

    fn entry(&self, name: &str) -> Option<Entry> {
        let among = |entries: &BTreeMap<String, Entry>| {
            entries.get(name).filter(|entry| !unquote(&entry.text).is_empty()).cloned()
        };
        let own_variable = || {
            let typed = Environment::of_process().typed(ENGINE.feeding(name)?.name)?;
            Some(Entry { text: typed.text, source: Some(typed.source) })
        };
        among(&self.given).or_else(own_variable).or_else(|| among(&self.fallbacks))
    }

    /// What providers are given.
    #[doc(hidden)]
    pub fn options(&self) -> Result<Options> {
        let defaults = Options::default();
        let sources: Sources =
            ENGINE.settings().filter_map(|name| Some((name, self.source(name)?))).collect();
        let devices = self.value("devices");
        if let Some(list) = &devices {
            DeviceList::parse(list).map_err(|cause| {
                Error::invalid(format!("the setting {}: {cause}", sources.name("devices")))
            })?;
        }
        let socket_dir = match self.value("socket_dir") {
            None => SocketDir::Automatic,
            Some(word) if text::flag(&word) == Some(false) => SocketDir::Off,
            Some(path) => SocketDir::Named(path.into()),
        };
        Ok(Options {
            named: self.transport_names()?.is_some(),
            socket_dir,
            sysfs: self.value("sysfs").map_or(defaults.sysfs, Into::into),
            devices,
            gid_index: self.number("gid_index")?,
            service_level: self.number("service_level")?.unwrap_or(defaults.service_level),
            traffic_class: self.number("traffic_class")?.unwrap_or(defaults.traffic_class),
            partition_key: self.number("partition_key")?,
            ack_timeout: self.number("ack_timeout")?.unwrap_or(defaults.ack_timeout),
            retry_count: self.number("retry_count")?.unwrap_or(defaults.retry_count),
            queue_pairs: self.number("queue_pairs")?,
            data_direct: self.read("data_direct", Value::flag)?.unwrap_or(defaults.data_direct),
            relaxed_ordering: self
                .read("relaxed_ordering", Value::flag)?
                .unwrap_or(defaults.relaxed_ordering),
            notifications: self
                .read("notifications", Value::flag)?
                .unwrap_or(defaults.notifications),
            max_message: self.read("max_message", Value::size)?,
            max_registration: self.read("max_registration", Value::size)?,
            queue_depth: self.number("queue_depth")?,
            sources,
            ..defaults
        })
    }

    /// Checks every setting, and opens nothing.
    pub fn validate(&self) -> Result<()> {
        let config = self.check()?;
        let mut addresses =
            config.listen.iter().filter_map(|(host, port)| resolve(host, *port).ok()).flatten();
        addresses.try_for_each(|address| config.check_exposure(address))
    }

    pub(crate) fn check(&self) -> Result<Config> {
        let mut names = self.given.keys().chain(self.fallbacks.keys());
        if let Some(name) = names.find(|name| ENGINE.feeding(name).is_none()) {
            let known = ENGINE.settings().collect::<Vec<_>>().join(", ");
            return Err(Error::invalid(format!(
                "no setting is called {name:?}; there are {known}"
            )));
        }
        let listen = self.read("listen", |value| {
            let split = |item: &String| text::address(item).map(|(h, port)| (h, port.unwrap_or(0)));
            let addresses: Option<Vec<_>> = value.list()?.iter().map(split).collect();
            addresses.filter(|all| !all.is_empty())
        })?;
        let advertise = self.read("advertise", |value| {
            let is_wildcard =
                |host: &str| host.parse().is_ok_and(|ip: std::net::IpAddr| ip.is_unspecified());
            value.address().filter(|(host, _)| !is_wildcard(host))
        })?;
        let timeout = self.read("timeout", Value::duration)?;

        Ok(Config {
            listen: listen.unwrap_or_else(|| vec![("127.0.0.1".into(), 0)]),
            advertise,
            transports: self.transport_names()?,
            token: self.value("token"),
            insecure: self.read("insecure", Value::flag)?.unwrap_or(false),
            encrypt: self.encrypts()?,
            encrypt_local: self.read("encrypt_local", Value::flag)?.unwrap_or(false),
            timeout: timeout.unwrap_or(Duration::from_secs(10)).min(FOR_EVER),
            workers: self.number("workers")?.unwrap_or_else(default_workers),
            options: self.options()?,
        })
    }

    /// The transports that are named, or `None` for the automatic choice.
    pub fn transport_names(&self) -> Result<Option<Vec<&'static str>>> {
        let named = self.read("transports", |value| {
            let items = value.list()?;
            let mut named = Vec::new();
            if !matches!(&items[..], [only] if only.eq_ignore_ascii_case("auto")) {
                for item in items {
                    let name = text::choice(&item, &transport::NAMES)?;
                    if !named.contains(&name) {
                        named.push(name);
                    }
                }
            }
            Some(named)
        })?;
        Ok(named.filter(|named| !named.is_empty()))
    }

    /// Reads a setting in the grammar of its variable. `narrow` may still refuse the value.
    fn read<T>(&self, name: &str, narrow: impl FnOnce(Value) -> Option<T>) -> Result<Option<T>> {
        let (Some(variable), Some(Entry { text, source })) =
            (ENGINE.feeding(name), self.entry(name))
        else {
            return Ok(None);
        };
        variable.grammar.parse(&text).and_then(narrow).map(Some).ok_or_else(|| {
            let source = source.map(|source| format!(" ({source})")).unwrap_or_default();
            let takes = variable.takes();
            Error::invalid(format!("the setting {name}{source} is {text:?}; it takes {takes}"))
        })
    }

    fn number<T: TryFrom<i64>>(&self, name: &str) -> Result<Option<T>> {
        self.read(name, |value| value.number()?.try_into().ok())
    }
}

impl fmt::Debug for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shown = self.given.iter().map(|(name, entry)| match name.as_str() {
            "token" => (name, "(hidden)"),
            _ => (name, entry.text.as_str()),
        });
        f.debug_map().entries(shown).finish()
    }
}

/// The program's own threads need cores too.
fn default_workers() -> usize {
    std::thread::available_parallelism().map_or(1, |cores| (cores.get() / 2).clamp(1, 8))
}

/// A token read from a file often ends in a newline at one end only.
pub(crate) fn clean_token(token: &str) -> String {
    unquote(token).to_owned()
}

/// The level that `FERRYWIRE_LOG` asks for. The library installs no subscriber; a front end does.
pub fn log_level() -> Result<Option<LevelFilter>> {
    let level = Environment::of_process().choice("FERRYWIRE_LOG");
    let level = level.map_err(|cause| Error::invalid(cause.to_string()))?;
    Ok(level.and_then(|name| name.replace("warning", "warn").parse().ok()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bad_value_names_the_setting_and_what_it_takes() {
        for (name, value, takes) in [
            ("timeout", "soon", "seconds"),
            ("timeout", "0", "above 0"),
            ("timeout", "-1", "above 0"),
            ("transports", "shm,rdma", "shm, tcp, rc"),
            ("retry_count", "8", "0 to 7"),
            ("insecure", "maybe", "true or false"),
            ("encrypt", "tls", "true or false"),
            ("listen", "host:port", "[::1]:0"),
            ("advertise", "0.0.0.0", "not a wildcard"),
            ("max_message", "1", "at least 1K"),
        ] {
            let error = Settings::new().set(name, value).check().err().unwrap().to_string();
            assert!(error.starts_with(&format!("the setting {name} is")), "{error}");
            assert!(error.contains(takes), "{error}");
        }
        let error = Settings::new().set("timeuot", 1).check().err().unwrap().to_string();
        assert!(error.contains("timeuot") && error.contains("timeout"), "{error}");
    }

    #[test]
    fn errors_name_the_source_of_the_value_in_force() {
        let borrowed = Settings::new().fallback_from("traffic_class", 999, "MC_IB_TC");
        let error = borrowed.check().err().unwrap().to_string();
        assert!(error.starts_with("the setting traffic_class (MC_IB_TC) is \"999\""), "{error}");
        let error = borrowed.set("traffic_class", 998).check().err().unwrap().to_string();
        assert!(error.starts_with("the setting traffic_class is \"998\""), "{error}");

        // A provider finds this one, long after the settings were read.
        let absent = Settings::new().transports("rc").fallback_from("devices", "no0", "A_LIST");
        let error = crate::Engine::new(absent).err().unwrap().to_string();
        assert!(error.contains("devices (A_LIST): \"no0\" matches no device"), "{error}");
    }

    #[test]
    fn a_socket_directory_is_a_path_or_off_and_must_be_usable() {
        let read = |text| Settings::new().socket_dir(text).options().unwrap().socket_dir;
        assert_eq!(read(" Off\r"), SocketDir::Off);
        assert_eq!(read("\"/run/my sockets\"\n"), SocketDir::Named("/run/my sockets".into()));
        let missing = Settings::new().fallback_from("socket_dir", "/no/such/place", "A_PATH");
        let error = crate::Engine::new(missing).err().unwrap().to_string();
        assert!(error.contains("socket_dir (A_PATH) is \"/no/such/place\""), "{error}");
    }

    #[test]
    fn the_table_names_every_transport() {
        let takes = ENGINE.feeding("transports").unwrap().takes();
        assert_eq!(takes, format!("auto, or a list of {}", transport::NAMES.join(", ")));
    }

    #[test]
    fn values_are_read_as_people_type_them() {
        let config = Settings::new()
            .transports("\" SHM, tcp,shm, \"")
            .set("timeout", "500 ms")
            .set("partition_key", "0x8001")
            .set("notifications", "Off\r")
            .token("secret\n")
            .listen("127.0.0.1, [::1]:9000")
            .check()
            .unwrap();
        assert_eq!(config.transports.unwrap(), ["shm", "tcp"]);
        assert_eq!(config.timeout, Duration::from_millis(500));
        assert_eq!(config.options.partition_key, Some(0x8001));
        assert!(!config.options.notifications);
        assert_eq!(config.token.unwrap(), "secret");
        assert_eq!(config.listen, [("127.0.0.1".into(), 0), ("::1".into(), 9000)]);
    }

    #[test]
    fn validation_refuses_an_open_address_as_the_engine_does() {
        let open = Settings::new().listen("0.0.0.0:0");
        assert!(open.validate().unwrap_err().to_string().contains("FERRYWIRE_TOKEN"));
        assert!(open.token("secret").validate().is_ok());
    }

    #[test]
    fn debug_output_hides_the_token() {
        assert!(!format!("{:?}", Settings::new().token("hunter2")).contains("hunter2"));
    }
}
