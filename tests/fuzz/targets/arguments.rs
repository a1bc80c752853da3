//! A call's arguments, before each built-in profile: no form that passes holds a separator of its sink,
//! and the built-in roles follow the class.
//!
//! The input is `TOOL`, a tab and a JSON object; or `TOOL`, a tab, `ARGUMENT`, a tab and its text. Anything
//! else is taken as the value of some argument of some tool.

use std::sync::LazyLock;

use breakgate_policy::{
    Class, Classifier, Context, Json, Paths, Platform, Profile, Profiles, Roles, ToolCall,
};

use super::choice;

static PROFILES: LazyLock<Profiles> =
    LazyLock::new(|| Profiles::new(&Default::default()).expect("the built-in profiles load"));
static ROLES: LazyLock<Roles> =
    LazyLock::new(|| Roles::new(&Default::default()).expect("the built-in roles load"));
/// Each tool with each of its arguments.
static PLACES: LazyLock<Vec<(&str, &str)>> = LazyLock::new(|| {
    let of_profile = |profile: &'static Profile| {
        profile
            .tool_names()
            .flat_map(|tool| profile.arguments(tool).into_iter().map(move |name| (tool, name)))
    };
    PROFILES.iter().flat_map(|profile| of_profile(profile)).collect()
});

const HIGHEST_CLASSES: [(&str, Class); 5] = [
    ("viewer", Class::Read),
    ("analyst", Class::Annotate),
    ("debugger", Class::Control),
    ("patcher", Class::Mutate),
    ("admin", Class::Mutate),
];
/// A profile, an argument of any of its tools, and what would end the command that it is pasted into.
const SINKS: [(&str, &str, &str); 8] = [
    ("x64dbg", "target", ";,\"\\{}\n\r\0"),
    ("x64dbg", "register", ";,\"\\{}\n\r\0"),
    ("x64dbg", "condition", ";\"\n\r\0"),
    ("x64dbg", "log", ";\"\n\r\0"),
    ("x64dbg", "searchText", ";\"\n\r\0"),
    ("x64dbg", "filePath", ";\"\n\r\0"),
    ("radare2-mcp", "address", ";|>@`'\"\n\r\0"),
    ("gdb-mcp", "command", "\n\r\0"),
];

pub fn check(input: &[u8]) -> bool {
    let Some(call) = read_call(&String::from_utf8_lossy(input)) else { return false };
    let mut is_guarded = false;
    for profile in PROFILES.iter().filter(|profile| profile.knows(call.name())) {
        let classifier = Classifier { profile: Some(profile.clone()), ..Default::default() };
        is_guarded |= check_call(&call, &profile.name, &classifier);
    }
    is_guarded
}

fn read_call(text: &str) -> Option<ToolCall> {
    let (tool, arguments) = match text.splitn(3, '\t').collect::<Vec<_>>()[..] {
        [tool, name, value] => (tool, Json::object([(name, value.into())])),
        [tool, arguments] => (tool, Json::parse(arguments).ok()?),
        _ => {
            let (tool, name) = PLACES[choice(text.as_bytes()) % PLACES.len()];
            (tool, Json::object([(name, Json::parse(text).unwrap_or_else(|_| text.into()))]))
        }
    };
    ToolCall::new(tool.into(), arguments).ok()
}

fn check_call(call: &ToolCall, profile: &str, classifier: &Classifier) -> bool {
    let classed = classifier.classify(call);
    assert!(classifier.outcomes(call.name()).any(|foreseen| foreseen == classed), "{profile}: {classed:?}");
    assert!(classed.guarded || classed.class >= Class::Host, "{profile}: {classed:?}");

    let classify_edited = |edit: fn(&mut Json)| {
        let mut arguments = call.arguments().clone();
        edit(&mut arguments);
        ToolCall::new(call.name().into(), arguments).ok().map(|edited| classifier.classify(&edited))
    };
    assert_eq!(classify_edited(Json::sort_keys), Some(classed), "{profile}: the order of keys counts");
    let with_stranger = classify_edited(|arguments| arguments.set("not in a profile", 1.into()));
    assert!(with_stranger.is_none_or(|classed| !classed.guarded), "{profile}: an unknown argument passed");

    let (name, highest) = HIGHEST_CLASSES[choice(&call.arguments().to_vec()) % HIGHEST_CLASSES.len()];
    let context = Context { classifier, paths: &Paths::lexical(Platform::Windows), bearer: false };
    let decision = ROLES.get(name).expect("the role is built in").decide(call.clone(), context);
    assert_eq!(
        decision.ok().as_ref().map(|permit| permit.call()),
        (classed.class <= highest).then_some(call)
    );

    for (_, argument, separators) in SINKS.iter().filter(|(owner, ..)| classed.guarded && *owner == profile) {
        let text = call.arguments().get(argument).and_then(Json::as_str).unwrap_or_default();
        assert!(!text.contains(|c| separators.contains(c)), "{profile}: {argument} took {text:?}");
    }
    classed.guarded
}
