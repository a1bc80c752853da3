//! One libFuzzer program for all targets, so that the gate is linked once. `FUZZ_TARGET` picks one.
#![no_main]

use std::sync::LazyLock;

use breakgate::fuzzing::{TARGETS, Target};

static TARGET: LazyLock<Target> = LazyLock::new(|| {
    let wanted = std::env::var("FUZZ_TARGET").unwrap_or_default();
    let found = TARGETS.iter().find(|(name, _)| *name == wanted);
    found.expect("FUZZ_TARGET names a file in tests/fuzz/targets").1
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    TARGET(input);
});
