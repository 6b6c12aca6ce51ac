//! What other projects' variables mean here, to the part of ferrywire that reads each.

use ferrywire::Settings;
use ferrywire_host::lists::Resolved;
use ferrywire_host::variables::{
    ECOSYSTEMS, ENGINE, Ecosystem, Environment, Fallback, Grammar, NCCL, NcclConf, Typed,
};
use ferrywire_host::{Host, Result};
use ferrywire_nccl_setup::Setup;

/// A part of ferrywire, and the variables that it would find.
pub struct Part {
    pub name: &'static str,
    pub ecosystem: &'static Ecosystem,
    pub environment: Environment,
    /// Its variables that name devices, read in their owner's grammar. The first is the one used.
    pub lists: Vec<(Typed, Result<Resolved>)>,
}

pub struct Variables {
    pub nccl_conf: NcclConf,
    pub parts: Vec<Part>,
}

impl Variables {
    pub fn read(host: &Host) -> Self {
        let nccl_conf =
            if host.is_live() { NcclConf::of_this_host() } else { NcclConf::of_named_file() };
        let mut parts = Vec::new();
        for ecosystem in ECOSYSTEMS.into_iter().filter(|it| !std::ptr::eq(*it, &ENGINE)) {
            let is_nccl = std::ptr::eq(ecosystem, &NCCL);
            let environment =
                if is_nccl { nccl_conf.environment() } else { Environment::of_process() };
            parts.push(Part::new(ecosystem.reader, ecosystem, environment, host));
        }
        if names().any(|name| name.starts_with("FLAGCX_")) {
            let environment = Environment::of_process().for_flagcx();
            parts.push(Part::new("the plugin under FlagCX", &NCCL, environment, host));
        }
        Self { nccl_conf, parts }
    }
}

impl Part {
    fn new(
        name: &'static str,
        ecosystem: &'static Ecosystem,
        environment: Environment,
        host: &Host,
    ) -> Self {
        let lists = ecosystem.variables.iter().filter_map(|variable| {
            let Grammar::Devices(resolve) = variable.grammar else { return None };
            let typed = environment.typed(variable.name)?;
            let resolved = resolve(&typed.text, host);
            Some((typed, resolved))
        });
        Self { name, ecosystem, lists: lists.collect(), environment }
    }

    pub fn is_plugin(&self) -> bool {
        std::ptr::eq(self.ecosystem, &NCCL)
    }

    pub fn list(&self) -> Option<&Resolved> {
        self.lists.first()?.1.as_ref().ok()
    }

    /// What the plugin's own code makes of these variables.
    pub fn plugin_setup(&self, own: &Settings, host: &Host) -> ferrywire_nccl_setup::Result<Setup> {
        let read = if host.is_live() { Setup::read } else { Setup::of_copy };
        read(&self.environment, own.clone())
    }

    /// The settings that it takes from its variables, where `own` does not outrank them.
    pub fn settings(&self, own: &Settings, host: &Host) -> Vec<Fallback> {
        let setup = self.is_plugin().then(|| self.plugin_setup(own, host).ok()).flatten();
        let all = setup.map(|setup| setup.settings).unwrap_or_else(|| {
            let rows = self.ecosystem.variables.iter().rev();
            own.clone().fallbacks(rows.filter_map(|row| self.environment.setting(row).ok()?))
        });
        let shown = ENGINE.settings().filter(|it| !["devices", "token"].contains(it));
        let taken = shown.filter(|setting| own.value(setting).is_none()).filter_map(|setting| {
            Some(Fallback { setting, value: all.value(setting)?, source: all.source(setting)? })
        });
        taken.collect()
    }
}

/// Every name in the environment.
pub fn names() -> impl Iterator<Item = String> {
    std::env::vars_os().map(|(name, _)| name.to_string_lossy().into_owned())
}

/// The variable in a source such as `NCCL_IB_TC in /etc/nccl.conf:3`.
pub fn name_in(source: &str) -> &str {
    source.split(' ').next().unwrap_or(source)
}
