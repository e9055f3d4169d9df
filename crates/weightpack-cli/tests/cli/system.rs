//! Permissions, and the shell's completions.

use crate::support::*;

#[test]
fn new_files_follow_the_umask_and_replaced_ones_keep_their_mode() {
    let folder = Folder::new();
    let modes = folder.ok("mkdir in; cp m.safetensors in
        for mask in 022 077; do umask $mask; weightpack compress -q m.safetensors -o $mask; weightpack compress -q in -o d$mask; done
        cp 077 kept; chmod 640 kept d022/*; weightpack compress -qf m.safetensors -o kept; weightpack compress -qf in -o d022
        stat -c %a 022 077 kept d022 d022/* d077 d077/*");
    assert_eq!(Vec::from_iter(modes.lines()), ["644", "600", "640", "755", "640", "700", "600"]);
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
