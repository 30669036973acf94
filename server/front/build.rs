fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    // Python's symbols come from the process that loads the extension. Apple's linker must be told.
    if std::env::var("CARGO_CFG_TARGET_VENDOR").is_ok_and(|vendor| vendor == "apple") {
        println!("cargo::rustc-link-arg-cdylib=-Wl,-undefined,dynamic_lookup");
    }
}
