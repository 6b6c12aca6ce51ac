//! What the models share.
//!
//! Each file in `tests/` includes the product's source by `#[path]`. That source takes its atomics
//! from `super::atomic`, which is the standard library's module there and [`atomic`] here.

pub mod atomic;

/// Runs `body` in every interleaving, with so many of each kind of [`atomic`] word to draw on.
pub fn model(words: usize, body: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    // Filling a ring of the real size takes thousands of steps.
    builder.max_branches = 10_000;
    builder.check(move || {
        atomic::reset(words);
        body();
    });
}
