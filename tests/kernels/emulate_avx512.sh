#!/usr/bin/env bash
# emulate_avx512.sh PROGRAM [FLAGS]: runs the operators' tests on Bochs's Skylake-X, for a machine without AVX-512.
# QEMU and Valgrind do not emulate it. Bochs is a whole computer, so it boots Debian's kernel. See `./run test avx512`.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
# shellcheck source=scripts/environment.sh
source "$root/scripts/environment.sh"
# shellcheck source=scripts/debian_package.sh
source "$root/scripts/debian_package.sh"

program=$1
install_system_packages bochs bochs-term bochsbios vgabios cpio genisoimage
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

kernel=$(apt-cache depends linux-image-cloud-amd64 | awk '/Depends/ { print $2 }')
for name in "$kernel" busybox-static isolinux syslinux-common; do unpack_debian_package "$name"; done

# The CD has the libraries where they are here. MKL loads the kernels for its processor later.
mkdir -p cd/{dev,proc,sys,tmp}
mapfile -t libraries < <(ldd "$program" | grep --only-matching '/[^ ]*')
cp "$program" cd/program
for file in "${libraries[@]}" "$LOCKSTEP_ENVIRONMENT"/lib/libmkl_{,vml_}avx2.so.*; do
  [[ ! -e $file ]] || install -D "$file" "cd$(realpath --no-symlinks "$file")"
done

mkdir -p start/{bin,cd}
cp package/bin/busybox start/bin/
for name in scsi_common scsi_mod libata ata_piix cdrom sr_mod isofs; do
  find package -name "$name.ko" -exec cp {} start/ \; -printf '%f\n'
done >start/modules
cat >start/init <<INIT
#!/bin/busybox sh
export PATH=/bin
/bin/busybox --install -s /bin
mount -t devtmpfs none /dev
for module in \$(cat /modules); do insmod /\$module; done
until mount -t iso9660 -o ro /dev/sr0 /cd; do sleep 5; done
mount -t devtmpfs none /cd/dev && mount -t proc none /cd/proc && mount -t sysfs none /cd/sys && mount -t tmpfs none /cd/tmp
# Bochs lacks an instruction of MKL's for AVX-512, and OpenMP cannot read its topology.
export MKL_ENABLE_INSTRUCTIONS=AVX2 KMP_AFFINITY=disabled LD_LIBRARY_PATH=$LOCKSTEP_ENVIRONMENT/lib
LOCKSTEP_OPERATORS=avx512 chroot /cd /program --timeout 3600 '--gtest_filter=Operators*' ${*:2}
echo "ended with \$?"
dmesg | grep traps
sleep 1
poweroff -f
INIT
chmod +x start/init
(cd start && find . | cpio --quiet --create --format newc) >cd/initrd
cp package/boot/vmlinuz-* cd/linux
cp package/usr/lib/ISOLINUX/isolinux.bin package/usr/lib/syslinux/modules/bios/ldlinux.c32 cd/
# Bochs misreports the size of the compacted register state, for which Linux would turn AVX off.
echo "default linux initrd=initrd console=ttyS0 quiet panic=-1 mitigations=off clearcpuid=xsaves,xsavec" >cd/isolinux.cfg
genisoimage -quiet -rock -disable-deep-relocation -b isolinux.bin -no-emul-boot -boot-load-size 4 -boot-info-table -o cd.iso cd

cat >bochsrc <<SETTINGS
cpu: model=corei7_skylake_x, ips=200000000, reset_on_triple_fault=0
memory: guest=2048, host=2048
ata0-master: type=cdrom, path=cd.iso, status=inserted
boot: cdrom
com1: enabled=1, mode=file, dev=console
display_library: term
speaker: enabled=0
sound: driver=dummy
log: log
SETTINGS
say "Emulating AVX-512, which takes some minutes"
touch console
TERM=vt100 timeout --signal KILL 3600 bochs-bin -q -f bochsrc <<<continue >screen 2>&1 &
tail --follow --lines +1 --pid $! console
grep --quiet '^ended with 0' console || die "the tests failed under emulation. Bochs's last words: $(tail -n 5 log)"
