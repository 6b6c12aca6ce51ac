mod gids;
mod lists;
mod manual;
mod nccl_conf;
mod selection;
mod text;
mod topology;
mod tree;
mod variables;

use ferrywire_host::{DeviceList, Selection};

fn select(tree: &tree::Tree, devices: &str, gid_index: Option<u32>) -> Selection {
    tree.host().select(&DeviceList::parse(devices).unwrap(), gid_index)
}

/// The selected ports, as in `mlx5_0:1 mlx5_1:1`.
fn names(selection: &Selection) -> String {
    selection.selected().map(|choice| choice.port.name()).collect::<Vec<_>>().join(" ")
}

#[track_caller]
fn assert_says(text: impl ToString, parts: &[&str]) {
    let text = text.to_string();
    parts.iter().for_each(|part| assert!(text.contains(part), "{part:?} is not in {text:?}"));
}

fn sources() -> ferrywire_host::variables::Sources {
    let pairs = [("devices", "NCCL_IB_HCA"), ("gid_index", "MC_GID_INDEX")];
    pairs.into_iter().map(|(setting, source)| (setting, source.to_owned())).collect()
}

fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
