"""A machine in which `apt-get install` of tree, jq or figlet needs no network."""

from boxwood import Image, Machine

_APT = "apt-get -qq -o APT::Sandbox::User=root"
_MAKE_REPOSITORY = f"""set -e
mkdir /repository; cd /repository
{_APT} update
{_APT} download tree figlet jq libjq1 libonig5
for deb in *.deb; do
    dpkg-deb --field "$deb"
    printf 'Filename: ./%s\\nSize: %s\\nSHA256: %.64s\\n\\n' "$deb" "$(stat -c %s "$deb")" "$(sha256sum "$deb")"
done > Packages
rm -f /etc/apt/sources.list.d/*
echo 'deb [trusted=yes] file:/repository ./' > /etc/apt/sources.list
{_APT} update
"""

machine = Machine(image=Image.debian().run(_MAKE_REPOSITORY))
