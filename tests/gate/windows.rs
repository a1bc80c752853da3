//! What is particular to Windows: access lists, Credential Manager, batch files and jobs.

use std::{
    env, fs,
    io::{BufRead, BufReader, ErrorKind, Read, Write},
    net::{TcpListener, TcpStream},
    os::windows::{fs::OpenOptionsExt, io::AsRawHandle},
    path::Path,
    ptr,
};

use breakgate_test_support::{
    process::{Process, breakgate},
    *,
};
use windows_sys::Win32::{
    Foundation::LocalFree,
    Security::{
        Authorization::{
            ConvertSecurityDescriptorToStringSecurityDescriptorW, GetSecurityInfo, SDDL_REVISION_1,
            SE_FILE_OBJECT,
        },
        DACL_SECURITY_INFORMATION,
    },
};

fn is_wine() -> bool {
    env::var_os("WINECONFIGDIR").is_some()
}

/// The access list of a file, folder or pipe, as SDDL.
#[expect(unsafe_code, reason = "Windows gives an access list only through these calls")]
fn access_list(path: &Path) -> String {
    const READ_CONTROL: u32 = 0x2_0000;
    const BACKUP_SEMANTICS: u32 = 0x200_0000;
    let mut options = fs::OpenOptions::new();
    options.access_mode(READ_CONTROL).custom_flags(BACKUP_SEMANTICS);
    // A pipe is busy between two clients.
    let file = wait_for(&format!("{path:?} to open"), || options.open(path).ok());
    let (mut descriptor, mut text, mut length) = (ptr::null_mut(), ptr::null_mut(), 0);
    let (part, no_sid, no_list) = (DACL_SECURITY_INFORMATION, ptr::null_mut(), ptr::null_mut());
    // SAFETY: the handle is open, results go to live locals, and each is read before it is freed.
    unsafe {
        let handle = file.as_raw_handle();
        assert_eq!(
            GetSecurityInfo(handle, SE_FILE_OBJECT, part, no_sid, no_sid, no_list, no_list, &mut descriptor),
            0
        );
        assert_ne!(
            ConvertSecurityDescriptorToStringSecurityDescriptorW(
                descriptor,
                SDDL_REVISION_1,
                part,
                &mut text,
                &mut length
            ),
            0
        );
        let list = String::from_utf16_lossy(std::slice::from_raw_parts(text, length as usize));
        LocalFree(text.cast());
        LocalFree(descriptor);
        list.trim_end_matches('\0').to_owned()
    }
}

/// It is open to one account, which is ours since we use it, and to no group.
#[track_caller]
fn assert_private(path: &Path) {
    let list = access_list(path);
    // Wine keeps a file's list as Unix mode bits, and always adds SYSTEM.
    let gets_system = is_wine() && !path.starts_with(r"\\.\pipe");
    let trustees = list.split_terminator(')').filter_map(|entry| entry.rsplit(';').next());
    let trustees: Vec<_> = trustees.filter(|trustee| !(gets_system && *trustee == "SY")).collect();
    let is_account = |trustee: &str| trustee.starts_with("S-1-5-21-") || trustee == "LA";
    assert!(matches!(trustees[..], [only] if is_account(only)), "{path:?} has {list}");
}

#[test]
fn an_agent_joins_calls_is_approved_and_is_revoked() {
    let debugger = Double::like("x64dbg");
    let gate = Gate::before(&debugger, "approval_wait = \"20s\"");
    let machine = gate.joined("alice", "admin");
    assert_has(machine.run(&["call", "GetAllRegisters"]).ok(), "ran GetAllRegisters");

    let mut raw =
        Process::start(&mut machine.command(&["call", "ExecuteDebuggerCommand", r#"{"command":"run"}"#]));
    let id = gate.waiting_call();
    assert_eq!(debugger.requests_of("tools/call").len(), 1);
    gate.run(&["approve", &id, "--yes"]).ok();
    assert_has(raw.finish().ok(), "ran ExecuteDebuggerCommand");

    gate.run(&["token", "revoke", "alice"]).ok();
    machine.run(&["call", "GetAllRegisters"]).fails_with("revoked");
    assert_eq!(debugger.requests_of("tools/call").len(), 2);
}

#[test]
fn state_and_reports_are_for_their_owner_alone() {
    let debugger = Double::like("x64dbg");
    let home = Home::with_config(&debugger.table("debugger"));
    // As a restored backup is: there already, with the access of the folder around it.
    home.write("gate/restored", "");
    let gate = Gate::start(home, &[]);
    let machine = gate.joined("alice", "viewer");
    assert_private(&gate.path().join("gate/restored"));
    for folder in [gate.path().join("gate"), machine.path().join("agent")] {
        assert_private(&folder);
        // Under wine a new file inherits nothing.
        if !is_wine() {
            fs::read_dir(folder).unwrap().for_each(|file| assert_private(&file.unwrap().path()));
        }
    }
    gate.run(&["audit", "report", "--output", "report.html"]).ok();
    assert_private(&gate.path().join("report.html"));
}

#[test]
fn the_control_pipe_is_for_its_owner_alone() {
    let debugger = Double::like("x64dbg");
    let gate = Gate::before(&debugger, "");
    let pipe = gate.read("gate/control");
    assert!(pipe.starts_with(r"\\.\pipe\"), "{pipe}");
    assert_private(pipe.as_ref());
    assert_eq!(gate.json(&["approvals"]), json!([]));
    assert_private(pipe.as_ref());
}

#[test]
fn the_key_is_in_credential_manager_and_does_not_roam() {
    struct Credential(keyring::Entry);
    impl Drop for Credential {
        fn drop(&mut self) {
            let _ = self.0.delete_credential();
        }
    }

    let debugger = Double::like("x64dbg");
    let gate = Gate::before(&debugger, "");
    let mut machine = Home::default();
    machine.env.clear();
    assert_has(machine.run(&["join", &gate.text(&["invite", "alice"], "link")]).ok(), "in the OS keyring");
    let enrolment = machine.read(&format!("agent/alice@127.0.0.1-{}.json", gate.port));
    let facts: Value = serde_json::from_str(&enrolment).unwrap();
    let key =
        Credential(keyring::Entry::new("breakgate", facts["key"]["thumbprint"].as_str().unwrap()).unwrap());

    assert_eq!(key.0.inner.get_attributes().unwrap()["persistence"], "Local");
    assert_lacks(enrolment, &key.0.get_password().unwrap());
    assert_eq!(fs::read_dir(machine.path().join("agent")).unwrap().count(), 1, "there is no key file");
    machine.run(&["call", "GetAllRegisters"]).ok();
    drop(key);
    machine.run(&["call", "GetAllRegisters"]).fails_with("in the OS keyring, which did not give it");
}

/// A gate before a launcher laid out as npm lays out `npx`. Beside the sample debugger, the launcher starts a
/// witness: the calling test again, which reports what it was given, and ends only with its connection.
struct Launched {
    gate: Gate,
    witness: BufReader<TcpStream>,
    report: Value,
}

impl Launched {
    fn start(arguments: &[&str], prepare: impl FnOnce(&mut Home, &Path) -> String) -> Self {
        const WITNESS: &str = "WITNESS_REPORTS_TO";
        if let Ok(address) = env::var(WITNESS) {
            let arguments: Vec<_> = env::args().skip_while(|word| word != "--").skip(1).collect();
            let variables: Vec<_> = env::vars().map(|(name, _)| name.to_uppercase()).collect();
            let mut stream = TcpStream::connect(address).unwrap();
            writeln!(stream, "{}", json!({"arguments": arguments, "variables": variables})).unwrap();
            let _ = stream.read(&mut [0]);
            std::process::exit(0);
        }

        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut home = Home::default();
        let script = format!(
            "@echo off\r\nset {WITNESS}={}\r\nstart \"\" /b \"{}\" --exact {} -- %* <nul >nul\r\n\"{}\" sample-debugger\r\n",
            listener.local_addr().unwrap(),
            env::current_exe().unwrap().display(),
            std::thread::current().name().unwrap(),
            breakgate().display(),
        );
        home.write("node js/launch", "#!/bin/sh\n");
        home.write("node js/launch.js", "");
        let folder = home.write("node js/launch.cmd", script).parent().unwrap().to_owned();
        home.env.push(("PATHEXT".into(), ".COM;.EXE;.JS;.BAT;.CMD".into()));
        let more = prepare(&mut home, &folder);
        home.write(
            "breakgate.toml",
            format!("[upstreams.s]\nshared = true\ncommand = {}\n{more}", json!(arguments)),
        );
        let gate = Gate::start(home, &[]);
        assert_has(gate.bearer("a", "viewer").call("GetAllRegisters", json!({})).text(), "pc=0x1000");

        listener.set_nonblocking(true).unwrap();
        let (stream, _) = wait_for("the witness", || listener.accept().ok());
        stream.set_nonblocking(false).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        let (mut witness, mut report) = (BufReader::new(stream), String::new());
        witness.read_line(&mut report).unwrap();
        Self { gate, witness, report: serde_json::from_str(&report).unwrap() }
    }

    #[track_caller]
    fn assert_witness_ends(&mut self) {
        let end = self.witness.read(&mut [0]).map_err(|error| error.kind());
        assert!(matches!(end, Ok(0) | Err(ErrorKind::ConnectionReset)), "it still runs: {end:?}");
    }
}

#[test]
fn a_bare_name_finds_its_cmd_launcher_and_arguments_stay_text() {
    let mut arguments =
        vec!["two words", "a&echo.>ran.txt", "b|c", "(d)", "e^f", "!OS!", "g\"&echo.>ran.txt&\"", ""];
    // Wine's cmd.exe expands variables a second time, in what it has just expanded.
    if !is_wine() {
        arguments.push("%OS%");
    }
    let launched = Launched::start(&[&["launch"], &arguments[..]].concat(), |home, folder| {
        home.env.push(("PATH".into(), format!("{};{}", folder.display(), env::var("PATH").unwrap())));
        String::new()
    });
    assert_eq!(launched.report["arguments"], json!(arguments));
    assert!(!launched.gate.path().join("ran.txt").exists());
}

#[test]
fn a_launcher_is_found_on_its_own_path_and_gets_none_of_our_variables() {
    let launched = Launched::start(&["launch"], |home, folder| {
        home.env.push(("Breakgate_Gate".into(), "alice".into()));
        format!("env = {{ Path = {}, MINE = 'yes' }}", quoted(folder))
    });
    assert_has(&launched.report["variables"], "\"MINE\"");
    assert_lacks(&launched.report["variables"], "BREAKGATE_");
}

#[test]
fn what_a_launcher_started_ends_when_the_gate_is_killed() {
    let mut launched = Launched::start(&[r"node js\launch"], |_, _| String::new());
    launched.gate.process.kill();
    launched.assert_witness_ends();
}

#[test]
fn what_a_launcher_started_ends_when_its_upstream_is_removed() {
    let other = Double::like("x64dbg");
    let mut launched = Launched::start(&[r"node js\launch.cmd"], |_, _| String::new());
    launched.gate.edit_config(|_| other.table("other"));
    launched.assert_witness_ends();
}
