#!/usr/bin/env bash
# package.sh CFXCTL FOLDER: writes FOLDER/cfxctl_VERSION_amd64.deb, and prints its path.
# The package's maintainer is DEBFULLNAME and DEBEMAIL, if they are set.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
# shellcheck source=scripts/packages.sh
. "$root/scripts/packages.sh"

if [ $# -ne 2 ]; then
    echo "usage: $0 CFXCTL FOLDER" >&2
    exit 2
fi
cfxctl=$(realpath "$1")
version=$("$cfxctl" --version | cut -d' ' -f2)
package=$(realpath "$2")/cfxctl_${version}_amd64.deb
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
umask 022
tree=$work/debian/cfxctl
share=$tree/usr/share

install -D --strip "$cfxctl" "$tree/usr/bin/cfxctl"
"$cfxctl" man --out "$share/man/man1"
gzip -9n "$share"/man/man1/*
for pair in bash:bash-completion/completions/cfxctl zsh:zsh/vendor-completions/_cfxctl \
    fish:fish/vendor_completions.d/cfxctl.fish; do
    "$cfxctl" completions "${pair%%:*}" | install -D -m 644 /dev/stdin "$share/${pair#*:}"
done
"$cfxctl" licences | install -D -m 644 /dev/stdin "$share/doc/cfxctl/copyright"
cp -r --no-preserve=mode "$root/README.md" "$root/docs" "$root/examples" "$share/doc/cfxctl/"
install -D -m 644 "$root/kernel-patch/COPYING" "$share/doc/cfxctl/kernel-patch/COPYING"

# cfxctl looks for these beside its own folder, so that the first guest needs no compiler.
for part in kernel firmware; do
    built=$("$root/images/build-$part.sh")
    install -D -m 644 -t "$tree/usr/lib/cfx/$part" "${built%/*}"/*
done
# With Debian's source packages, these are the source of both.
for series in kernel-patch/series firmware/series; do
    install -D -m 644 -t "$share/doc/cfxctl/$series" "$root/$series"/*
done
cat "$tree/usr/lib/cfx/firmware/licences.txt" >>"$share/doc/cfxctl/copyright"
install -D -m 644 "$root/include/cfx.h" "$tree/usr/include/cfx.h"

# dpkg-shlibdeps insists on a source package's control file.
mkdir "$tree/DEBIAN"
touch "$work/debian/control"
libraries=$(cd "$work" && dpkg-shlibdeps -O debian/cfxctl/usr/bin/cfxctl)
cat >"$tree/DEBIAN/control" <<END
Package: cfxctl
Version: $version
Architecture: amd64
Maintainer: ${DEBFULLNAME:-The cfx project} <${DEBEMAIL:-root@localhost}>
Installed-Size: $(du -sk "$tree/usr" | cut -f1)
Depends: ${libraries#shlibs:Depends=}$(printf ', %s' "${run_packages[@]}")
Suggests: libvirt-clients, gdb$(printf ', %s' "${guest_build_packages[@]}")
Section: admin
Priority: optional
Description: hardens container images for AMD SEV-SNP confidential VMs
 cfxctl finds the stores of secrets in stock binaries, rewrites the binaries to
 mask them against the ciphertext side channel, and rolls the result out to
 attested guests.
END
(cd "$tree" && find usr -type f -print0 | sort -z | xargs -0 md5sum >DEBIAN/md5sums)
dpkg-deb --root-owner-group --build "$tree" "$package" >&2
printf '%s\n' "$package"
