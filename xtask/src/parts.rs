//! What is compiled inside the tree for the guests.
//!
//! Apart from what boots a guest, each part is a folder to be laid over a guest's root.

use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use crate::tree::Tree;
use crate::workspace;

/// Where a command in a tree sees the source of rdma-core, after [`show_rdma_core`].
pub const RDMA_CORE: &str = "/tmp/rdma-core";

/// Debian 13's source serves for Debian 12 too, whose libibverbs has the same private headers.
pub fn show_rdma_core(command: &mut Command) -> Result<()> {
    let source = Tree::base()?.root.join("usr/src/rdma-core");
    command.arg("--ro-bind").arg(source).arg(RDMA_CORE);
    Ok(())
}

/// The initramfs that mounts the tree as a guest's root.
pub fn initramfs(tree: &Tree) -> Result<PathBuf> {
    let sources = workspace::path("xtask/initramfs");
    let entry = tree.derive("initramfs").input_folder(&sources)?;
    let folder = entry.get("the initramfs", |build| {
        let mut command = tree.command(&sources, &build.out);
        build.run(command.args(["/srv/build.sh", &tree.kernel_version()?, "/mnt"]))
    })?;
    Ok(folder.join("initramfs.cpio"))
}

/// `vmlinuz` and `initramfs.cpio` of a small guest, out of a tree that has the guest package.
pub fn libvirt_guest(tree: &Tree) -> Result<PathBuf> {
    let sources = workspace::path("xtask/libvirt-guest");
    let entry = tree.derive("libvirt-guest").input_folder(&sources)?;
    entry.get("a guest for libvirt", |build| {
        let mut command = tree.command(&sources, &build.out);
        build.run(command.args(["/srv/build.sh", &tree.kernel_version()?, "/mnt"]))
    })
}

/// Our kernel module.
pub fn module(tree: &Tree) -> Result<PathBuf> {
    let recipe = r#"
        make -C /srv/module KDIR="$KDIR" OUT=/tmp/out
        install -D -m 644 -t /mnt/usr/local/lib/modules /tmp/out/virtio_pvrdma.ko"#;
    compile(tree, "module", &["include", "module"], recipe)
}

/// Our libibverbs provider.
pub fn provider(tree: &Tree) -> Result<PathBuf> {
    let recipe = "
        make -C /srv/provider OUT=/tmp/out
        make -C /srv/provider OUT=/tmp/out install DESTDIR=/mnt";
    compile(tree, "provider", &["include", "provider"], recipe)
}

/// Our verbs test programs.
pub fn test_programs(tree: &Tree) -> Result<PathBuf> {
    let recipe = "
        make -C /srv/tests OUT=/tmp/out
        find /tmp/out -type f -executable -exec install -D -t /mnt/usr/local/bin {} +";
    compile(tree, "test-programs", &["include", "tests"], recipe)
}

/// Linux's own `vmw_pvrdma`, unmodified.
pub fn stock_driver(tree: &Tree) -> Result<PathBuf> {
    let recipe = r#"
        cp -R /usr/src/linux/drivers /tmp
        driver=/tmp/drivers/infiniband/hw/vmw_pvrdma
        make -C "$KDIR" M=$driver CONFIG_INFINIBAND_VMWARE_PVRDMA=m modules
        install -D -m 644 -t /mnt/usr/local/lib/modules $driver/vmw_pvrdma.ko"#;
    compile(tree, "stock-driver", &[], recipe)
}

/// Runs the shell commands of `recipe`, which read the `inputs` folders of `guest/`.
fn compile(tree: &Tree, name: &'static str, inputs: &[&str], recipe: &str) -> Result<PathBuf> {
    let sources = workspace::path("guest");
    let mut entry = tree.derive(name).input(recipe);
    for input in inputs {
        entry = entry.input_folder(&sources.join(input))?;
    }
    entry.get(&format!("the guests' {name}"), |build| {
        let jobs = std::thread::available_parallelism()?;
        let kernel = tree.kernel_version()?;
        let mut command = tree.command(&sources, &build.out);
        show_rdma_core(&mut command)?;
        command
            .env("RDMA_CORE", RDMA_CORE)
            .env("KDIR", format!("/lib/modules/{kernel}/build"))
            .env("MAKEFLAGS", format!("-j{jobs}"))
            .args(["sh", "-ec", &format!("mkdir /tmp/out\n{recipe}")]);
        build.run(&mut command)
    })
}
