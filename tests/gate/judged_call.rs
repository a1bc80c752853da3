//! However a call is spelled, the debugger gets exactly what was judged and recorded, or nothing.
//! The seed is fixed, so a failure repeats.

use std::collections::HashMap;

use breakgate_test_support::*;
use proptest::{
    collection::vec,
    prelude::*,
    sample::select,
    strategy::ValueTree,
    test_runner::{Config, RngSeed, TestRunner},
};
use serde_json::value::RawValue;

const CALLS: usize = 400;
/// Addresses, and whether the role `debugger` may set a breakpoint there.
const TARGETS: [(&str, bool); 6] = [
    ("0x401000", true),
    ("kernel32.CreateFileW", true),
    ("[rsp+8]", true),
    ("401000;run", false),
    ("401000\nrun", false),
    ("bpgoto(1)", false),
];

/// A piece of JSON.
#[derive(Clone, Debug)]
struct Spelled {
    sent: String,
    /// The one form in which it may reach the debugger.
    plain: String,
    /// No key is repeated, and all of it is JSON.
    is_sound: bool,
}

impl Spelled {
    fn verbatim(text: impl ToString) -> Self {
        Self { sent: text.to_string(), plain: text.to_string(), is_sound: true }
    }

    fn joined(parts: &[Spelled], [open, between, close]: [&str; 3], gap: &str) -> Self {
        let each = |form: fn(&Spelled) -> &str| parts.iter().map(form).collect::<Vec<_>>();
        Self {
            sent: format!(
                "{open}{gap}{}{close}",
                each(|part| &part.sent).join(&format!("{gap}{between}{gap}"))
            ),
            plain: format!("{open}{}{close}", each(|part| &part.plain).join(between)),
            is_sound: parts.iter().all(|part| part.is_sound),
        }
    }
}

fn gap() -> impl Strategy<Value = &'static str> {
    select(vec!["", "", " ", "\r\n\t"])
}

/// A string in which any character may be escaped.
fn string(text: &str) -> BoxedStrategy<Spelled> {
    let spellings = |c: char| {
        let usual = json!(c).to_string();
        let usual = if c == '/' { r"\/" } else { &usual[1..usual.len() - 1] };
        let units = c.encode_utf16(&mut [0; 2]).to_vec();
        let lower = units.iter().map(|unit| format!(r"\u{unit:04x}")).collect();
        let upper = units.iter().map(|unit| format!(r"\u{unit:04X}")).collect();
        select(vec![usual.to_owned(), usual.to_owned(), lower, upper])
    };
    let plain = json!(text).to_string();
    let quote = move |parts: Vec<String>| Spelled {
        sent: format!("\"{}\"", parts.concat()),
        ..Spelled::verbatim(&plain)
    };
    text.chars().map(spellings).collect::<Vec<_>>().prop_map(quote).boxed()
}

/// An object with these members, in any order.
fn object(members: Vec<(&str, BoxedStrategy<Spelled>)>) -> BoxedStrategy<Spelled> {
    let members: Vec<_> = members.into_iter().map(|(key, value)| (string(key), value)).collect();
    (members.prop_shuffle(), gap()).prop_map(|(members, gap)| object_of(members, gap)).boxed()
}

fn object_of(members: Vec<(Spelled, Spelled)>, gap: &str) -> Spelled {
    let keys: std::collections::HashSet<_> = members.iter().map(|(key, _)| key.plain.clone()).collect();
    let pairs: Vec<_> =
        members.into_iter().map(|(key, value)| Spelled::joined(&[key, value], ["", ":", ""], gap)).collect();
    let whole = Spelled::joined(&pairs, ["{", ",", "}"], gap);
    Spelled { is_sound: whole.is_sound && keys.len() == pairs.len(), ..whole }
}

fn any_value() -> BoxedStrategy<Spelled> {
    let text = |pattern: &'static str| pattern.prop_flat_map(|text| string(&text));
    let broken =
        select(vec![r#""\ud800""#, "\"\n\"", "01", "1.", "+1", "NaN", "'a'", "[1,]", r#"{"\u0000":1}"#]);
    let leaf = prop_oneof![
        4 => select(vec!["null", "true", "-0", "1.0", "18446744073709551616"]).prop_map(Spelled::verbatim),
        8 => r"-?(0|[1-9][0-9]{0,40})(\.[0-9]{1,20})?([eE][+-]?[0-9]{1,2})?".prop_map(Spelled::verbatim),
        8 => text(r#"["\\/1a\-\n\x00\x7fé\u{2028}\u{202e}😀]{0,6}"#),
        1 => broken.prop_map(|text| Spelled { is_sound: false, ..Spelled::verbatim(text) }),
    ];
    let nested = move |inner: BoxedStrategy<Spelled>| {
        prop_oneof![
            (vec(inner.clone(), 0..4), gap()).prop_map(|(items, gap)| Spelled::joined(
                &items,
                ["[", ",", "]"],
                gap
            )),
            (vec((text(r#"["\\1a]{1,2}"#), inner), 0..4), gap())
                .prop_map(|(members, gap)| object_of(members, gap)),
        ]
    };
    leaf.prop_recursive(5, 24, 3, nested).boxed()
}

/// A tool, its arguments, and whether the role has that form.
fn call() -> impl Strategy<Value = (&'static str, Spelled, bool)> {
    let at = |tool, key, others: Vec<(&'static str, BoxedStrategy<Spelled>)>, is_open: bool| {
        select(&TARGETS[..]).prop_flat_map(move |(target, is_harmless)| {
            let members = [vec![(key, string(target))], others.clone()].concat();
            (Just(tool), object(members), Just(is_open && is_harmless))
        })
    };
    prop_oneof![
        4 => (Just("Echo"), object(vec![("message", any_value())]), Just(true)),
        3 => at("RunToAddress", "address", vec![("timeoutMs", any_value())], true),
        2 => at("SetBreakpoint", "target", vec![], true),
        1 => at("SetBreakpoint", "target", vec![("target", string("401000;run"))], false),
        1 => at("SetBreakpoint", "target", vec![("Target", string("401000;run"))], false),
        1 => at("FreeMemory", "address", vec![], false),
    ]
}

/// A whole request, and the tool and arguments that it should bring to the debugger, if any.
fn request() -> impl Strategy<Value = (String, Option<(&'static str, String)>)> {
    call().prop_flat_map(|(tool, arguments, is_allowed)| {
        let meta = object(vec![("name", string("run")), ("arguments", any_value())]);
        let params =
            vec![("name", string(tool)), ("arguments", Just(arguments.clone()).boxed()), ("_meta", meta)];
        let members = vec![
            ("jsonrpc", string("2.0")),
            ("id", "[1-9][0-9]{0,20}".prop_map(Spelled::verbatim).boxed()),
            ("method", string("tools/call")),
            ("params", object(params)),
        ];
        object(members).prop_map(move |whole| {
            (whole.sent, (is_allowed && whole.is_sound).then(|| (tool, arguments.plain.clone())))
        })
    })
}

#[test]
fn the_debugger_gets_exactly_the_call_that_was_judged_and_recorded_or_nothing() {
    let debugger = Double::like("x64dbg");
    let gate = Gate::before(&debugger, "");
    let agent = gate.bearer("a", "debugger");
    let mut runner = TestRunner::new(Config { rng_seed: RngSeed::Fixed(7), ..Config::default() });
    let (requests, mut forwarded) = (request(), Vec::new());
    for _ in 0..CALLS {
        let (body, expected) = requests.new_tree(&mut runner).unwrap().current();
        let answer = Answer::of(agent.post(body.clone()));
        let arrived = debugger.requests_of("tools/call").split_off(forwarded.len());
        assert_eq!(arrived.len(), expected.iter().len(), "{body} got {answer:?}");
        let Some((tool, arguments)) = expected else { continue };
        let (id, params) =
            (&arrived[0].json["id"], format!(r#"{{"name":"{tool}","arguments":{arguments}}}"#));
        assert_eq!(
            arrived[0].body,
            format!(r#"{{"jsonrpc":"2.0","id":{id},"method":"tools/call","params":{params}}}"#)
        );
        assert_eq!(answer.text(), format!("ran {tool}"));
        // The log escapes what a terminal would act on.
        let escape = |text: String, c: char| text.replace(c, &format!(r"\u{:04x}", u32::from(c)));
        forwarded.push([
            format!("\"{tool}\""),
            ['\x7f', '\u{2028}', '\u{202e}'].into_iter().fold(arguments, escape),
        ]);
    }
    assert!((CALLS / 4..CALLS * 3 / 4).contains(&forwarded.len()), "{} calls passed", forwarded.len());

    agent.call("Last", json!({}));
    gate.audited(json!({"tool": "Last"}));
    let log = gate.read("gate/audit.jsonl");
    let allowed = log.split_inclusive('\n').filter_map(|line| {
        let record: HashMap<&str, &RawValue> = serde_json::from_str(line).ok()?;
        (record["event"].get() == r#""call""# && record["decision"].get() == r#""allow""#)
            .then(|| ["tool", "arguments"].map(|key| record[key].get().to_owned()))
    });
    assert_eq!(allowed.collect::<Vec<_>>(), forwarded);
}
