//! The state folder: one gate at a time, keys of its own, and no silent repair.

use std::fs;

use breakgate_test_support::{browser::Flow, *};

use crate::code_flow::setting;

const PAGE: usize = 4096;

/// Starts the gate on each damaged copy of its state, and then on the whole one.
fn refuses_each(damage: impl Fn(&[u8]) -> Vec<Vec<u8>>, complaint: &str) -> Gate {
    let (_debugger, mut gate) = setting("");
    let token = gate.text(&["token", "issue", "a"], "access_token");
    gate.process.kill();
    // A command settles what the kill may have cut short.
    gate.run(&["token", "list"]).ok();
    let (path, address) = (gate.path().join("gate/state.db"), format!("127.0.0.1:{}", gate.port));
    let (whole, authority) = (fs::read(&path).unwrap(), gate.read("gate/ca.pem"));
    for (number, damaged) in damage(&whole).iter().enumerate() {
        fs::write(&path, damaged).unwrap();
        assert_has(gate.run(&["serve", "--listen", &address]).fails_with(complaint), "state.db");
        assert!(fs::read(&path).unwrap() == *damaged, "copy {number} was changed");
        assert_eq!(gate.read("gate/ca.pem"), authority);
    }
    fs::write(&path, whole).unwrap();
    gate.restart();
    assert_eq!(gate.with_token(&token).call("Echo", json!({})).text(), "ran Echo");
    gate
}

fn overwritten(whole: &[u8], start: usize, bytes: &[u8]) -> Vec<u8> {
    let mut copy = whole.to_vec();
    copy[start..start + bytes.len()].copy_from_slice(bytes);
    copy
}

fn place(whole: &[u8], part: &[u8]) -> usize {
    whole.windows(part.len()).position(|window| window == part).unwrap()
}

#[test]
fn a_damaged_state_file_stops_the_gate_and_is_left_as_it_is() {
    let damage = |whole: &[u8]| {
        let cuts = [0, 1, 100, PAGE, whole.len() - PAGE].map(|size| whole[..size].to_vec());
        let pages = (0..8).map(|page| overwritten(whole, page * PAGE, &[0xa5; PAGE]));
        let newer_version = overwritten(whole, 60, &[0, 0, 1, 0]);
        cuts.into_iter().chain(pages).chain([vec![0; whole.len()], newer_version]).collect()
    };
    refuses_each(damage, "It was left as it is");
}

#[test]
fn a_state_file_that_lacks_part_of_its_last_page_stops_the_gate() {
    refuses_each(|whole| vec![whole[..whole.len() - 1].to_vec()], "It was left as it is");
}

#[test]
fn a_signing_key_with_a_flipped_bit_stops_the_gate() {
    let damage = |whole: &[u8]| {
        let copy = Home::default();
        let state = rusqlite::Connection::open(copy.write("state.db", whole)).unwrap();
        let seed: Vec<u8> = state.query_row("SELECT seed FROM signing_keys", [], |row| row.get(0)).unwrap();
        vec![overwritten(whole, place(whole, &seed), &[seed[0] ^ 1])]
    };
    refuses_each(damage, "It was left as it is");
}

#[test]
fn a_damaged_authority_stops_the_gate_and_names_the_way_out() {
    let damage = |whole: &[u8]| vec![overwritten(whole, place(whole, b"BEGIN CERTIFICATE"), b"?")];
    let mut gate = refuses_each(damage, "keys reset");
    gate.process.kill();
    gate.write("gate/state.db", &damage(&fs::read(gate.path().join("gate/state.db")).unwrap())[0]);
    gate.run(&["keys", "reset"]).ok();
    gate.restart();
}

#[test]
fn a_second_serve_is_refused_and_the_first_goes_on() {
    let (_debugger, gate) = setting("");
    let agent = gate.bearer("a", "viewer");
    gate.run(&["serve", "--listen", "127.0.0.1:0"]).fails_with("another gate is running");
    assert_eq!(agent.call("Echo", json!({})).text(), "ran Echo");
    // The second has taken over neither the control channel, nor the URL for invites, nor the log.
    gate.run(&["token", "revoke", "a"]).ok();
    agent.call("Echo", json!({})).is_oauth_error(401, "invalid_token", "revoked");
    assert!(gate.text(&["invite", "b"], "link").starts_with(&format!("{}/", gate.url)));
    gate.audited(json!({"event": "revoke"}));
    assert_eq!(gate.audit().iter().filter(|record| record["event"] == "policy").count(), 1);
}

#[test]
fn two_fresh_installs_share_no_key() {
    // One URL for both, so that only their keys can tell them apart.
    let [(_a, first), (_b, second)] = [(); 2].map(|()| setting("public_url = 'https://gate.test'"));
    let keys = |gate: &Gate| {
        let signing = Answer::of(gate.client.get(format!("{}/.well-known/jwks.json", gate.url))).json();
        [signing["keys"][0]["x"].as_str().unwrap().to_owned(), gate.text(&["ca"], "fingerprint")]
    };
    keys(&first).iter().zip(keys(&second)).for_each(|(ours, theirs)| assert_ne!(*ours, theirs));
    let token = first.text(&["token", "issue", "a"], "access_token");
    second.with_token(&token).ask("ping", json!({})).is_oauth_error(401, "invalid_token", "current key");

    // The sealing key is never shown, but a client id carries its seal.
    let flow = Flow::new(&first).with("resource", "");
    assert_eq!(flow.open().answer.status, 200);
    assert_has(Flow { gate: &second, ..flow }.open().answer.body, "Remove the server from the client");
}
