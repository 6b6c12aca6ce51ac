//! The report, which is both the JSON document and the source of the text.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// A step that left no document has null in its place, and a line in `failures`.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Report {
    pub version: String,
    pub system: String,
    pub doctor: Value,
    /// The listening host's, if there are two.
    pub listener_doctor: Value,
    pub verify: Value,
    pub bench: Bench,
    pub failures: Vec<String>,
    /// What was left out and why, and the steps' warnings.
    pub notes: Vec<String>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Bench {
    pub results: Vec<Row>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Row {
    /// As `bench` gave it.
    #[serde(flatten)]
    pub measured: Map<String, Value>,
    /// The connecting host's port and the listening host's, if a NIC carried the data.
    pub ports: Option<[String; 2]>,
    pub link_gb_per_s: Option<f64>,
    pub share_of_link: Option<f64>,
    pub ib_write_bw_gb_per_s: Option<f64>,
    pub share_of_ib_write_bw: Option<f64>,
}

impl Report {
    pub fn note(&mut self, note: String) {
        if !self.notes.contains(&note) {
            self.notes.push(note);
        }
    }
}

/// The entries of a list in another command's document; none if it is missing.
pub fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}
