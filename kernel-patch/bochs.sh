#!/usr/bin/env bash
# bochs.sh KERNEL INITRAMFS WORDS: boots a kernel under Bochs, with WORDS on its command line, and prints its
# console once it has powered off or panicked. Unlike QEMU's emulator, Bochs has AVX-512 and `xsaves`.
set -euo pipefail
if [ $# -ne 3 ]; then
    echo "usage: $0 KERNEL INITRAMFS WORDS" >&2
    exit 2
fi
# Earlier versions misreport the size of a compacted image, and Linux then turns `xsave` off.
if [[ $(bochs --help 2>&1) != *'Emulator '[3-9].* ]]; then
    echo "this takes Bochs 3, which Debian 13 has" >&2
    exit 3
fi
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir "$work/disc"
cp "$1" "$work/disc/kernel"
cp "$2" "$work/disc/initrd"
cd "$work"

cp /usr/lib/ISOLINUX/isolinux.bin /usr/lib/syslinux/modules/bios/ldlinux.c32 disc/
# A panic ends in a triple fault, and that ends Bochs.
echo "DEFAULT kernel initrd=initrd console=ttyS0,115200 panic=-1 reboot=triple $3" >disc/isolinux.cfg
xorriso -report_about SORRY -as mkisofs -b isolinux.bin -no-emul-boot -boot-info-table -o disc.iso disc 2>log

cat >bochsrc <<END
cpu: model=corei7_skylake_x, ips=200000000, reset_on_triple_fault=0
memory: guest=256, host=256
romimage: file=/usr/share/seabios/bios.bin
vgaromimage: file=/usr/share/seabios/vgabios-isavga.bin
ata0-master: type=cdrom, path=disc.iso, status=inserted
boot: cdrom
com1: enabled=1, mode=file, dev=console
display_library: term
sound: driver=dummy
panic: action=fatal
END
# Debian's build starts in its debugger. Every way in which the guest can end counts as a failure of Bochs.
printf 'continue\nquit\n' >commands
TERM=vt100 timeout --signal KILL 1800 bochs -q -f bochsrc -rc commands </dev/null >>log 2>&1 || true
if [ ! -s console ]; then
    tail -n 20 log >&2
    exit 1
fi
tr -d '\r' <console
