//! The tests that the documents cite as evidence exist.

use std::{collections::HashSet, fs};

use breakgate_test_support::*;

fn test_names() -> HashSet<String> {
    let mut files = ["certs", "policy", "proxy", "tests/gate", "tests/outside"]
        .map(|folder| files_under(&repo(folder)))
        .concat();
    files.retain(|file| file.extension().is_some_and(|extension| extension == "rs"));
    let source: String = files.iter().map(|file| fs::read_to_string(file).unwrap()).collect();
    let name = |rest: &str| Some(rest.split_once("fn ")?.1.split_once('(')?.0.to_owned());
    ["#[test]", "#[tokio::test"].iter().flat_map(|mark| source.split(mark).skip(1)).filter_map(name).collect()
}

/// A test is named by a sentence, and no config key or parameter has that many words.
fn is_test_name(text: &str) -> bool {
    text.split('_').count() >= 4 && text.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_'))
}

#[test]
fn each_test_and_test_file_that_a_document_cites_exists() {
    let (tests, other_words) = (test_names(), ["token_endpoint_auth_method"]);
    for page in ["docs/faults.md", "SECURITY.md"] {
        let text = fs::read_to_string(repo(page)).unwrap();
        let quoted = text.split('`').skip(1).step_by(2).filter(|word| !other_words.contains(word));
        let cited: Vec<_> = quoted.filter(|word| is_test_name(word) || word.ends_with(".rs")).collect();
        let exists =
            |word: &str| tests.contains(word) || repo("tests").join(word).exists() || repo(word).exists();
        let missing: Vec<_> = cited.iter().filter(|word| !exists(word)).collect();
        assert!(missing.is_empty() && !cited.is_empty(), "{page} cites {missing:?}");
    }
}
