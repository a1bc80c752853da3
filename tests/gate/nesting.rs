//! JSON inside a string inside JSON starts the count of levels anew, and must not exhaust the stack.

use breakgate_test_support::*;

/// Layers of JSON, each 60 arrays deep, around a string that holds the next. With these escapes the text
/// does not double at each layer.
fn layered(layers: usize) -> String {
    (0..layers).fold("int a;".to_owned(), |inner, _| {
        let escaped = inner.replace('\\', r"\u005c").replace('"', r"\u0022");
        format!(r#"{}"{escaped}"{}"#, "[".repeat(60), "]".repeat(60))
    })
}

#[test]
fn an_argument_with_layer_on_layer_of_json_leaves_its_guarded_form_and_the_gate_goes_on() {
    let debugger = Double::like("ida-pro-mcp");
    let gate = Gate::before(&debugger, "");
    let agent = gate.bearer("a", "analyst");
    let declare = |layers| agent.call("declare_type", json!({"decls": layered(layers)}));
    for layers in [300, 5] {
        declare(layers).is_tool_error("outside the tool's guarded forms");
    }
    debugger.ran_nothing();
    assert_eq!(declare(4).text(), "ran declare_type");
}
