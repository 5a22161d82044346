//! Help and completions.

use crate::workspace::Workspace;

#[test]
fn every_command_has_help_with_an_example_of_itself() {
    let workspace = Workspace::new();
    for command in ["generate", "replay", "report", "export", "bench", "serve", "completions"] {
        let help = workspace.run(&format!("{command} --help")).succeeds().stdout;
        let examples = help.split_once("Examples:").unwrap().1;
        assert!(examples.contains(&format!("rollick {command} ")), "{help}");
    }
}

#[cfg(unix)]
#[test]
fn bash_completes_a_flag() {
    let script = r#"source <("$0" completions bash); COMP_WORDS=(rollick serve --kv-le); COMP_CWORD=2
        _rollick rollick --kv-le serve; echo "${COMPREPLY[@]}""#;
    let mut bash = std::process::Command::new("bash");
    let output = bash.args(["-c", script, env!("CARGO_BIN_EXE_rollick")]).output().unwrap();
    assert_eq!(String::from_utf8_lossy(&output.stdout), "--kv-lease-seconds\n", "{output:?}");
}
