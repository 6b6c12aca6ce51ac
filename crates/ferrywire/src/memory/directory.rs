//! An engine's open regions, by name.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::{Arc, Weak};

use super::local::RegionCore;
use super::names::secret_of;
use crate::budget::{Account, Budget};
use crate::error::{Error, Result};

/// About what a region takes, with its name and its handles.
const RECORD: usize = 1024;

type ByName = BTreeMap<String, Arc<RegionCore>>;

/// Secret names are kept apart, so that a listing never has to step over them.
pub(crate) struct Directory {
    public: ByName,
    secret: ByName,
    /// Those that no peer can find. Each lasts only as long as its handles and its transfers.
    local: Vec<Weak<RegionCore>>,
    /// It has no limit of its own, and only notices that memory is running out.
    account: Account,
}

impl Default for Directory {
    fn default() -> Self {
        let account = Account::new(&Budget::new(usize::MAX));
        Self { public: ByName::new(), secret: ByName::new(), local: Vec::new(), account }
    }
}

impl Directory {
    fn table(&self, name: &str) -> &ByName {
        if secret_of(name).is_some() { &self.secret } else { &self.public }
    }

    fn table_mut(&mut self, name: &str) -> &mut ByName {
        if secret_of(name).is_some() { &mut self.secret } else { &mut self.public }
    }

    pub fn find(&self, name: &str) -> Option<&Arc<RegionCore>> {
        self.table(name).get(name)
    }

    pub fn insert(&mut self, region: Arc<RegionCore>) -> Result<()> {
        self.account.charge(RECORD).map_err(|_| Error::out_of_memory("one more region"))?;
        self.table_mut(&region.name).insert(region.name.clone(), region);
        Ok(())
    }

    pub fn insert_local(&mut self, region: &Arc<RegionCore>) {
        if self.local.len() == self.local.capacity() {
            self.local.retain(|known| known.strong_count() > 0);
            self.local.reserve(self.local.len());
        }
        self.local.push(Arc::downgrade(region));
    }

    /// Frees a region's name, unless another region has taken it since.
    pub fn remove(&mut self, region: &RegionCore) {
        if self.find(&region.name).is_some_and(|known| known.id == region.id) {
            self.table_mut(&region.name).remove(&region.name);
            self.account.release(RECORD);
        }
    }

    pub fn all(&self) -> impl Iterator<Item = Arc<RegionCore>> {
        let local = self.local.iter().filter_map(Weak::upgrade);
        let published = self.public.values().chain(self.secret.values()).cloned();
        published.chain(local.filter(|region| !region.gate().is_closed()))
    }

    /// In order, the regions that sort after `after` and that one who knows `after` may see.
    pub fn after<'a>(&'a self, after: &'a str) -> impl Iterator<Item = &'a Arc<RegionCore>> {
        let secret = secret_of(after).unwrap_or_default();
        let later = self.table(after).range::<str, _>((Excluded(after), Unbounded));
        later.map(|(_, region)| region).take_while(move |region| region.name.starts_with(secret))
    }
}
