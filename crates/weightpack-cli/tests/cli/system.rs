//! Permissions, the shell's completions, and the promise that flags stay.

use std::collections::BTreeSet;

use crate::support::*;

#[test]
fn outputs_get_their_sources_mode_whatever_the_umask_or_the_file_replaced() {
    let folder = Folder::new();
    let modes = folder.ok("mkdir -m 750 in; chmod 640 m.safetensors; cp -p m.safetensors in
        for mask in 022 077; do umask $mask; weightpack compress -q m.safetensors -o $mask; weightpack compress -q in -o d$mask; done
        cp 077 kept; chmod 666 kept d022/*; weightpack compress -qf m.safetensors -o kept; weightpack compress -qf in -o d022
        stat -c %a 022 077 kept d022 d022/* d077 d077/*");
    assert_eq!(Vec::from_iter(modes.lines()), ["640", "640", "640", "750", "640", "750", "640"]);
}

#[test]
fn bash_completes_commands_and_flags() {
    let folder = Folder::new();
    let complete = |words: &str| {
        folder.ok(&format!(
            r#"source <(weightpack completions bash); COMP_WORDS=(weightpack {words}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
            _weightpack weightpack "${{COMP_WORDS[-1]}}" "${{COMP_WORDS[-2]}}"; echo "${{COMPREPLY[@]}}""#
        ))
    };
    assert_eq!(complete("dec"), "decompress\n");
    assert_eq!(complete("compress --be"), "--best\n");
    assert_eq!(complete("compress --codec z"), "zstd\n");
    for shell in ["zsh", "fish", "powershell", "elvish"] {
        assert!(folder.ok(&format!("weightpack completions {shell}")).contains("retention"));
    }
}

#[test]
fn help_puts_the_everyday_commands_and_flags_first() {
    let folder = Folder::new();
    let cases: [(&str, &[&str]); 3] = [
        ("", &["compress", "decompress", "verify", "info", "doctor", "zstd", "conformance"]),
        ("compress", &["--output", "--force", "--quiet", "--best", "--bits", "--codec", "--retention"]),
        ("decompress", &["--output", "--force", "--base", "--quiet", "--shape"]),
    ];
    for (command, order) in cases {
        let help = folder.ok(&format!("weightpack {command} --help"));
        let places = order.iter().map(|word| help.find(&format!(" {word}")).unwrap());
        assert!(places.is_sorted(), "{help}");
    }
}

#[test]
fn the_commands_and_flags_are_the_listed_ones() {
    let folder = Folder::new();
    let help = folder.ok("weightpack --help");
    let commands =
        help.lines().skip_while(|&line| line != "Commands:").skip(1).take_while(|line| !line.is_empty());
    let mut found = BTreeSet::new();
    for command in commands.filter_map(|line| line.strip_prefix("  ")?.split(' ').next()) {
        if matches!(command, "" | "help") {
            continue;
        }
        // A flag's line has its spellings and its value, and after two spaces perhaps its help.
        let help = folder.ok(&format!("weightpack {command} --help"));
        let lines = help.lines().map(str::trim).filter_map(|line| line.split("  ").next());
        let flags = lines.filter(|line| line.starts_with(['-', '<', '[']) && !line.contains(':'));
        let choices = help.lines().filter_map(|line| line.trim().strip_prefix("- ")?.split(':').next());
        found.extend(flags.chain(choices).map(|flag| format!("{command} {flag}")));
    }
    let listed =
        BTreeSet::from_iter(include_str!("../../../../api/command-line.txt").lines().map(str::to_owned));
    let lines = |from: &BTreeSet<String>, less| Vec::from_iter(from.difference(less).cloned()).join("\n");
    assert!(found == listed, "gone:\n{}\nnot listed:\n{}", lines(&listed, &found), lines(&found, &listed));
}
