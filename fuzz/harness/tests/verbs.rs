//! The target that needs a process of its own.

mod common;

#[test]
fn verbs() -> anyhow::Result<()> {
    pvrdmad_fuzz::verbs::load_adapter()?;
    common::exercise("verbs", pvrdmad_fuzz::verbs::run, 200)
}
