//! Runs each target on its seeds and on edits of them. The random seed is fixed, so a failure repeats.

use std::{cell::Cell, fs, path::Path};

use proptest::{
    collection::vec,
    prelude::*,
    sample::{Index, select},
    test_runner::{Config, RngSeed, TestRunner},
};

use super::TARGETS;

const CASES: u32 = 1500;

fn read(file: &str) -> String {
    fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fuzz").join(file)).unwrap()
}

/// A seed is one line, in which `␊` and `␍` stand for line breaks.
fn seeds(target: &str) -> Vec<Vec<u8>> {
    let file = read(&format!("seeds/{target}.txt"));
    file.lines().map(|seed| seed.replace('␊', "\n").replace('␍', "\r").into()).collect()
}

fn words() -> Vec<Vec<u8>> {
    let unquote = |line: &str| serde_json::from_str::<String>(line).unwrap().into();
    read("words.dict").lines().filter(|line| line.starts_with('"')).map(unquote).collect()
}

fn holds_for_edited_seeds(name: &str) {
    let (_, target) = TARGETS.into_iter().find(|(other, _)| *other == name).unwrap();
    for seed in seeds(name) {
        assert!(target(&seed), "the seed is refused: {}", seed.escape_ascii());
    }
    let insertion = prop_oneof![select(words()), vec(any::<u8>(), 0..2)];
    let edits = vec((any::<Index>(), 0..3_usize, insertion), 1..3);
    let inputs = (select(seeds(name)), edits).prop_map(|(mut input, edits)| {
        for (place, removed, inserted) in edits {
            let start = place.index(input.len() + 1);
            input.splice(start..input.len().min(start + removed), inserted);
        }
        input
    });
    let config =
        Config { cases: CASES, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() };
    let accepted = Cell::new(0);
    let outcome = TestRunner::new(config).run(&inputs, |input| {
        accepted.set(accepted.get() + u32::from(target(&input)));
        Ok(())
    });
    if let Err(proptest::test_runner::TestError::Fail(cause, input)) = &outcome {
        panic!("{cause}, for the input: {}", input.escape_ascii());
    }
    outcome.unwrap();
    assert!(accepted.get() > CASES / 100, "only {} inputs got past the parser", accepted.get());
}

macro_rules! tests {
    ($($target:ident),*) => {
        const _: () = assert!([$(stringify!($target)),*].len() == TARGETS.len(), "a target has no test");
        $(#[test]
        fn $target() {
            holds_for_edited_seeds(stringify!($target));
        })*
    };
}

tests!(arguments, client_message, config, event_stream, link, proof, upstream_reply);
