//! The server's side of PMI-1, as far as ranks use it to meet.

use std::collections::{BTreeSet, HashMap};

use super::Line;

/// Lines to send, each with its rank.
type Answers = Vec<(usize, String)>;

pub struct Server {
    size: usize,
    values: HashMap<String, String>,
    in_barrier: BTreeSet<usize>,
    first_gone: Option<usize>,
}

impl Server {
    pub fn new(size: usize) -> Self {
        Self { size, values: HashMap::new(), in_barrier: BTreeSet::new(), first_gone: None }
    }

    pub fn serve(&mut self, rank: usize, request: &Line) -> Answers {
        let key = request.field("key").unwrap_or_default();
        let answer = match request.field("cmd").unwrap_or_default() {
            "init" => "cmd=response_to_init pmi_version=1 pmi_subversion=1 rc=0".into(),
            "get_my_kvsname" => "cmd=my_kvsname kvsname=job".into(),
            "put" => {
                self.values.insert(key.into(), request.field("value").unwrap_or_default().into());
                "cmd=put_result rc=0".into()
            }
            "get" => match self.values.get(key) {
                Some(value) => format!("cmd=get_result rc=0 value={value}"),
                None => "cmd=get_result rc=1".into(),
            },
            "barrier_in" => {
                self.in_barrier.insert(rank);
                return self.release();
            }
            "blame" => "cmd=blame_ack".into(),
            "finalize" => "cmd=finalize_ack".into(),
            _ => "cmd=unknown rc=1".into(),
        };
        vec![(rank, answer)]
    }

    /// No barrier can complete from now on.
    pub fn exited(&mut self, rank: usize) -> Answers {
        self.first_gone.get_or_insert(rank);
        self.in_barrier.remove(&rank);
        self.release()
    }

    fn release(&mut self) -> Answers {
        let answer = match self.first_gone {
            Some(rank) => format!("cmd=barrier_out rc=1 gone={rank}"),
            None if self.in_barrier.len() == self.size => "cmd=barrier_out".into(),
            None => return Vec::new(),
        };
        std::mem::take(&mut self.in_barrier)
            .into_iter()
            .map(|rank| (rank, answer.clone()))
            .collect()
    }
}
