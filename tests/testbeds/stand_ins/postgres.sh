# Makes the user and the database on an empty volume, then serves them behind the password.
set -euo pipefail

if [[ ! -e $PGDATA/PG_VERSION ]]; then
  initdb --username="$POSTGRES_USER" --pwfile=<(echo "$POSTGRES_PASSWORD") --encoding=UTF8 --no-sync
  postgres --single postgres <<<"CREATE DATABASE $POSTGRES_DB"
  echo 'host all all all scram-sha-256' >>"$PGDATA/pg_hba.conf"
fi
exec postgres -c listen_addresses='*'
