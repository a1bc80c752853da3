//! `completions`.

use breakgate_test_support::*;

#[test]
fn each_shell_gets_a_script_that_knows_the_flags() {
    let home = Home::default();
    for shell in ["bash", "elvish", "fish", "powershell", "zsh"] {
        assert_has(home.run(&["completions", shell]).ok(), "upstream-token-file");
    }
    home.run(&["completions", "cmd"]).fails_with("powershell");
}

#[cfg(unix)]
#[test]
fn bash_completes_a_subcommand() {
    let home = Home::default();
    let script = home.write("breakgate.bash", home.run(&["completions", "bash"]).ok());
    let press_tab = r#"source "$0"; COMP_WORDS=(breakgate token rev); COMP_CWORD=2
        _breakgate breakgate rev token; echo "${COMPREPLY[@]}""#;
    assert_eq!(
        process::run(std::process::Command::new("bash").args(["-c", press_tab]).arg(script)).ok(),
        "revoke\n"
    );
}
