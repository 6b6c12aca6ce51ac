//! What an error completion means.

use crate::verbs::diagnosis;

/// The `ibv_wc_status` of a syndrome, so that failures read the same as over `rc`.
pub fn verbs_status(syndrome: u8) -> u32 {
    const GENERAL_ERROR: u32 = 21;
    match syndrome {
        0x01 | 0x02 | 0x04..=0x06 => syndrome.into(),
        0x10..=0x16 => u32::from(syndrome) - 0x10 + 7,
        0x22 => 16,
        _ => GENERAL_ERROR,
    }
}

/// The cause of a failure on a path that may never have worked, and the next step.
pub fn explain(syndrome: u8, vendor_syndrome: u8) -> String {
    let status = verbs_status(syndrome);
    let cause = diagnosis::completion(status, false);
    format!("{cause} (status {status}, vendor code {vendor_syndrome:#x})")
}
