//! The examples, and each TOML block of the manual, load and have no idle rule.

use std::{fs, path::PathBuf};

use breakgate_test_support::*;

fn files_in(folder: &str) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(repo(folder)).unwrap().map(|entry| entry.unwrap().path())
}

/// A state folder with this config, and with stand-ins for the files and the enrolments that it names.
fn hub_for(config: &str) -> Home {
    let (home, issuer) = (Home::with_config(config), crate::issuer::Issuer::start());
    let values =
        |key: &'static str| config.lines().filter_map(move |line| line.strip_prefix(key)?.split('"').nth(1));
    values("jwks_file").for_each(|name| drop(home.write(name, issuer.jwks().to_string())));
    values("ca_file").for_each(|name| drop(home.write(name, &issuer.authority)));
    for (index, name) in values("gate =").enumerate() {
        let url = if name.starts_with(char::is_numeric) {
            format!("https://{name}:8443")
        } else {
            format!("https://vm{index}.test")
        };
        let key = json!({"store": "file", "thumbprint": ""});
        home.write(
            &format!("agent/{index}.json"),
            json!({"version": 1, "url": url, "client_id": "", "agent": name, "role": "", "key": key})
                .to_string(),
        );
    }
    home
}

#[test]
fn each_example_passes_policy_check() {
    let set_ups = files_in("examples").filter(|folder| !folder.ends_with("service"));
    let configs: Vec<_> = set_ups.map(|folder| folder.join("breakgate.toml")).collect();
    assert!(configs.len() >= 2);
    for config in configs {
        let report = hub_for(&fs::read_to_string(&config).unwrap()).json(&[
            "policy",
            "check",
            "--config",
            config.to_str().unwrap(),
        ]);
        assert_eq!(report, json!({"ok": true, "problems": [], "notes": []}), "{config:?}");
    }
}

#[test]
fn each_block_of_the_manual_passes_policy_check() {
    // A block that names no upstream is about these. Each names a profile, so none is contacted.
    let usual = ["x64dbg", "gdb-mcp", "ida-pro-mcp"]
        .map(|name| format!("[upstreams.{name}]\ncommand = ['x']\nprofile = '{name}'\n"))
        .concat();
    let mut blocks = 0;
    for page in files_in("docs").filter(|path| path.is_file()).chain([repo("README.md")]) {
        let text = fs::read_to_string(&page).unwrap();
        for block in text.split("```toml\n").skip(1).map(|rest| rest.split("```").next().unwrap()) {
            let config =
                if block.contains("[upstreams.") { block.to_owned() } else { format!("{block}\n{usual}") };
            let report = hub_for(&config).run(&["policy", "check"]);
            assert!(report.status.success(), "{page:?}\n{block}\n{}", report.stdout);
            blocks += 1;
        }
    }
    assert!(blocks >= 6);
}
