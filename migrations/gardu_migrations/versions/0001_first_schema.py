"""The first schema."""

import sqlalchemy as sa
from alembic import op

from gardu_migrations.append_only import forbid_changes, forbid_changes_until_erasure

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "audit_log",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("actor", sa.Text(), nullable=False),
        sa.Column("action", sa.Text(), nullable=False),
        sa.Column("org_id", sa.Text(), nullable=True),
        sa.Column("subject", sa.Text(), nullable=False),
        sa.Column("details", sa.JSON(none_as_null=True), nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_audit_log"),
    )
    op.create_index("ix_audit_log_org_id_id", "audit_log", ["org_id", "id"], unique=False)
    op.create_table(
        "capacities",
        sa.Column("gpu_type", sa.Text(), nullable=False),
        sa.Column("since", sa.DateTime(timezone=True), nullable=False),
        sa.Column("gpus", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("gpu_type", "since", name="pk_capacities"),
    )
    op.create_table(
        "gateways",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("seen_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("batch", sa.BigInteger(), nullable=False),
        sa.Column("loads", sa.JSON(none_as_null=True), nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_gateways"),
    )
    op.create_table(
        "gpu_samples",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("at_s", sa.BigInteger(), nullable=False),
        sa.Column("step_seconds", sa.BigInteger(), nullable=False),
        sa.Column("node", sa.Text(), nullable=False),
        sa.Column("device", sa.BigInteger(), nullable=False),
        sa.Column("job_id", sa.Text(), nullable=True),
        sa.Column("seconds", sa.Double(), nullable=False),
        sa.Column("busy_seconds", sa.Double(), nullable=True),
        sa.Column("energy_joules", sa.Double(), nullable=True),
        sa.Column("hot_seconds", sa.Double(), nullable=False),
        sa.Column("power_capped_seconds", sa.Double(), nullable=False),
        sa.Column("memory_used_mib", sa.BigInteger(), nullable=True),
        sa.Column("temperature_c", sa.Double(), nullable=True),
        sa.PrimaryKeyConstraint("id", name="pk_gpu_samples"),
    )
    op.create_index("ix_gpu_samples_job_id_id", "gpu_samples", ["job_id", "id"], unique=False)
    op.create_index("ix_gpu_samples_node_id", "gpu_samples", ["node", "id"], unique=False)
    op.create_index(
        "ix_gpu_samples_step_seconds_at_s", "gpu_samples", ["step_seconds", "at_s"], unique=False
    )
    op.create_table(
        "idempotency_keys",
        sa.Column("owner", sa.Text(), nullable=False),
        sa.Column("key", sa.Text(), nullable=False),
        sa.Column("request_hash", sa.Text(), nullable=False),
        sa.Column("answer", sa.LargeBinary(), nullable=False),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.PrimaryKeyConstraint("owner", "key", name="pk_idempotency_keys"),
    )
    op.create_index(
        "ix_idempotency_keys_created_at", "idempotency_keys", ["created_at"], unique=False
    )
    op.create_table(
        "installation",
        sa.Column("id", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("mark", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_installation"),
    )
    op.create_table(
        "leases",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("token", sa.Text(), nullable=False),
        sa.Column("expires_at", sa.DateTime(timezone=True), nullable=False),
        sa.PrimaryKeyConstraint("name", name="pk_leases"),
    )
    op.create_table(
        "orgs",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("erased_at", sa.DateTime(timezone=True), nullable=True),
        sa.PrimaryKeyConstraint("id", name="pk_orgs"),
    )
    op.create_table(
        "outbox",
        sa.Column("task", sa.Text(), nullable=False),
        sa.Column("subject_id", sa.Text(), nullable=False),
        sa.Column("resends", sa.BigInteger(), nullable=False),
        sa.Column("due_at", sa.DateTime(timezone=True), nullable=False),
        sa.PrimaryKeyConstraint("task", "subject_id", name="pk_outbox"),
    )
    op.create_index("ix_outbox_due_at", "outbox", ["due_at"], unique=False)
    op.create_table(
        "pools",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("provider", sa.Text(), nullable=False),
        sa.Column("spec", sa.JSON(none_as_null=True), nullable=False),
        sa.Column("sealed_credentials", sa.LargeBinary(), nullable=True),
        sa.Column("credential_names", sa.JSON(), nullable=False),
        sa.Column("min_nodes", sa.BigInteger(), nullable=False),
        sa.Column("idle_seconds", sa.BigInteger(), nullable=False),
        sa.Column("boot_seconds", sa.BigInteger(), nullable=False),
        sa.Column("is_single_use", sa.Boolean(), nullable=False),
        sa.Column("is_exclusive", sa.Boolean(), nullable=False),
        sa.Column("has_fixed_hosts", sa.Boolean(), nullable=False),
        sa.Column("powered_gpus", sa.BigInteger(), nullable=True),
        sa.Column("image", sa.Text(), nullable=True),
        sa.Column("cordoned_hosts", sa.JSON(none_as_null=True), nullable=False),
        sa.Column("failures", sa.BigInteger(), nullable=False),
        sa.Column("retry_at", sa.DateTime(timezone=True), nullable=True),
        sa.Column("last_error", sa.Text(), nullable=True),
        sa.Column("last_error_at", sa.DateTime(timezone=True), nullable=True),
        sa.Column("sweep_due_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("deleted_at", sa.DateTime(timezone=True), nullable=True),
        sa.PrimaryKeyConstraint("name", name="pk_pools"),
    )
    op.create_table(
        "prices",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("gpu_type", sa.Text(), nullable=False),
        sa.Column("region", sa.Text(), nullable=True),
        sa.Column("starts_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("price_idr_per_gpu_hour", sa.BigInteger(), nullable=True),
        sa.Column("spot_price_idr_per_gpu_hour", sa.BigInteger(), nullable=True),
        sa.PrimaryKeyConstraint("id", name="pk_prices"),
    )
    op.create_index(
        "ix_prices_gpu_type_starts_at", "prices", ["gpu_type", "starts_at"], unique=False
    )
    op.create_table(
        "tax_rules",
        sa.Column("starts_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("changes", sa.JSON(none_as_null=True), nullable=False),
        sa.PrimaryKeyConstraint("starts_at", name="pk_tax_rules"),
    )
    op.create_table(
        "tries",
        sa.Column("subject_hash", sa.Text(), nullable=False),
        sa.Column("count", sa.BigInteger(), nullable=False),
        sa.Column("ends_at", sa.DateTime(timezone=True), nullable=False),
        sa.PrimaryKeyConstraint("subject_hash", name="pk_tries"),
    )
    op.create_index("ix_tries_ends_at", "tries", ["ends_at"], unique=False)
    op.create_table(
        "users",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("email", sa.Text(), nullable=True),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("is_admin", sa.Boolean(), nullable=False),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_users"),
        sa.UniqueConstraint("email", name="uq_users_email"),
    )
    op.create_table(
        "allocations",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("pool", sa.Text(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("job", sa.JSON(none_as_null=True), nullable=True),
        sa.Column("since", sa.DateTime(timezone=True), nullable=False),
        sa.Column("has_been_up", sa.Boolean(), nullable=False),
        sa.Column("failure_code", sa.Text(), nullable=True),
        sa.Column("failure_message", sa.Text(), nullable=True),
        sa.ForeignKeyConstraint(["pool"], ["pools.name"], name="fk_allocations_pool"),
        sa.PrimaryKeyConstraint("id", name="pk_allocations"),
    )
    op.create_index("ix_allocations_pool", "allocations", ["pool"], unique=False)
    op.create_table(
        "billing_profiles",
        sa.Column("org_id", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=True),
        sa.Column("address", sa.Text(), nullable=False),
        sa.Column("email", sa.Text(), nullable=True),
        sa.Column("npwp", sa.Text(), nullable=True),
        sa.Column("nik", sa.Text(), nullable=True),
        sa.Column("nitku", sa.Text(), nullable=True),
        sa.Column("buyer_type", sa.Text(), nullable=False),
        sa.Column("language", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(["org_id"], ["orgs.id"], name="fk_billing_profiles_org_id"),
        sa.PrimaryKeyConstraint("org_id", name="pk_billing_profiles"),
    )
    op.create_table(
        "code",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("org_id", sa.Text(), nullable=False),
        sa.Column("sha256", sa.Text(), nullable=False),
        sa.Column("size_bytes", sa.BigInteger(), nullable=False),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.ForeignKeyConstraint(["org_id"], ["orgs.id"], name="fk_code_org_id"),
        sa.PrimaryKeyConstraint("id", name="pk_code"),
        sa.UniqueConstraint("org_id", "sha256", name="uq_code_org_id_sha256"),
    )
    op.create_table(
        "credentials",
        sa.Column("user_id", sa.Text(), nullable=False),
        sa.Column("password_hash", sa.Text(), nullable=True),
        sa.Column("sealed_totp", sa.LargeBinary(), nullable=True),
        sa.Column("last_totp_step", sa.BigInteger(), nullable=False),
        sa.Column("recovery_hashes", sa.JSON(), nullable=False),
        sa.Column("oidc_identity", sa.Text(), nullable=True),
        sa.ForeignKeyConstraint(["user_id"], ["users.id"], name="fk_credentials_user_id"),
        sa.PrimaryKeyConstraint("user_id", name="pk_credentials"),
        sa.UniqueConstraint("oidc_identity", name="uq_credentials_oidc_identity"),
    )
    op.create_table(
        "forecasts",
        sa.Column("org_id", sa.Text(), nullable=False),
        sa.Column("by_job_id", sa.JSON(none_as_null=True), nullable=False),
        sa.ForeignKeyConstraint(["org_id"], ["orgs.id"], name="fk_forecasts_org_id"),
        sa.PrimaryKeyConstraint("org_id", name="pk_forecasts"),
    )
    op.create_table(
        "grants",
        sa.Column("entry_id", sa.Text(), nullable=False),
        sa.Column("org_id", sa.Text(), nullable=False),
        sa.Column("left_idr", sa.BigInteger(), nullable=False),
        sa.Column("expires_at", sa.DateTime(timezone=True), nullable=False),
        sa.ForeignKeyConstraint(["org_id"], ["orgs.id"], name="fk_grants_org_id"),
        sa.PrimaryKeyConstraint("entry_id", name="pk_grants"),
    )
    op.create_index("ix_grants_org_id", "grants", ["org_id"], unique=False)
    op.create_table(
        "holds",
        sa.Column("attempt_id", sa.Text(), nullable=False),
        sa.Column("org_id", sa.Text(), nullable=False),
        sa.Column("amount_idr", sa.BigInteger(), nullable=False),
        sa.CheckConstraint("amount_idr >= 0", name="never_negative"),
        sa.ForeignKeyConstraint(["org_id"], ["orgs.id"], name="fk_holds_org_id"),
        sa.PrimaryKeyConstraint("attempt_id", name="pk_holds"),
    )
    op.create_index("ix_holds_org_id", "holds", ["org_id"], unique=False)
    op.create_table(
        "ledger",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("org_id", sa.Text(), nullable=False),
        sa.Column("number", sa.BigInteger(), nullable=False),
        sa.Column("cause", sa.Text(), nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("debit", sa.Text(), nullable=False),
        sa.Column("credit", sa.Text(), nullable=False),
        sa.Column("amount_idr", sa.BigInteger(), nullable=False),
        sa.Column("promo_idr", sa.BigInteger(), nullable=False),
        sa.Column("balance_after_idr", sa.BigInteger(), nullable=False),
        sa.Column("job_id", sa.Text(), nullable=True),
        sa.Column("attempt_id", sa.Text(), nullable=True),
        sa.Column("note", sa.Text(), nullable=False),
        sa.Column("at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("counts_at", sa.DateTime(timezone=True), nullable=False),
        sa.CheckConstraint("amount_idr > 0", name="positive"),
        sa.ForeignKeyConstraint(["org_id"], ["orgs.id"], name="fk_ledger_org_id"),
        sa.PrimaryKeyConstraint("id", name="pk_ledger"),
        sa.UniqueConstraint("cause", name="uq_ledger_cause"),
        sa.UniqueConstraint("org_id", "number", name="uq_ledger_org_id_number"),
    )
    op.create_index(
        "ix_ledger_org_id_counts_at_number",
        "ledger",
        ["org_id", "counts_at", "number"],
        unique=False,
    )
    op.create_table(
        "mails",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("org_id", sa.Text(), nullable=False),
        sa.Column("member_id", sa.Text(), nullable=True),
        sa.Column("type", sa.Text(), nullable=False),
        sa.Column("data", sa.JSON(none_as_null=True), nullable=False),
        sa.Column("failures", sa.BigInteger(), nullable=False),
        sa.Column("next_try_at", sa.DateTime(timezone=True), nullable=True),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.ForeignKeyConstraint(["org_id"], ["orgs.id"], name="fk_mails_org_id"),
        sa.PrimaryKeyConstraint("id", name="pk_mails"),
    )
    op.create_index("ix_mails_next_try_at", "mails", ["next_try_at"], unique=False)
    op.create_index(
        "ix_mails_org_id_type_created_at", "mails", ["org_id", "type", "created_at"], unique=False
    )
    op.create_table(
        "members",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("org_id", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("email", sa.Text(), nullable=True),
        sa.Column("role", sa.Text(), nullable=False),
        sa.Column("user_id", sa.Text(), nullable=True),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("removed_at", sa.DateTime(timezone=True), nullable=True),
        sa.ForeignKeyConstraint(["org_id"], ["orgs.id"], name="fk_members_org_id"),
        sa.ForeignKeyConstraint(["user_id"], ["users.id"], name="fk_members_user_id"),
        sa.PrimaryKeyConstraint("id", name="pk_members"),
    )
    op.create_index("ix_members_org_id", "members", ["org_id"], unique=False)
    op.create_index("ix_members_user_id", "members", ["user_id"], unique=False)
    op.create_table(
        "projects",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("org_id", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.ForeignKeyConstraint(["org_id"], ["orgs.id"], name="fk_projects_org_id"),
        sa.PrimaryKeyConstraint("id", name="pk_projects"),
        sa.UniqueConstraint("org_id", "name", name="uq_projects_org_id_name"),
    )
    op.create_table(
        "quota_shares",
        sa.Column("org_id", sa.Text(), nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("max_gpus", sa.BigInteger(), nullable=False),
        sa.ForeignKeyConstraint(["org_id"], ["orgs.id"], name="fk_quota_shares_org_id"),
        sa.PrimaryKeyConstraint("org_id", "kind", "name", name="pk_quota_shares"),
    )
    op.create_table(
        "quotas",
        sa.Column("org_id", sa.Text(), nullable=False),
        sa.Column("max_gpus", sa.BigInteger(), nullable=True),
        sa.Column("max_queued_jobs", sa.BigInteger(), nullable=True),
        sa.Column("max_gpu_hours_per_month", sa.Double(), nullable=True),
        sa.Column("max_storage_gb", sa.Double(), nullable=True),
        sa.ForeignKeyConstraint(["org_id"], ["orgs.id"], name="fk_quotas_org_id"),
        sa.PrimaryKeyConstraint("org_id", name="pk_quotas"),
    )
    op.create_table(
        "recent_use",
        sa.Column("org_id", sa.Text(), nullable=False),
        sa.Column("gpu_type", sa.Text(), nullable=False),
        sa.Column("tier", sa.Text(), nullable=False),
        sa.Column("gpus", sa.Double(), nullable=False),
        sa.Column("at", sa.DateTime(timezone=True), nullable=False),
        sa.ForeignKeyConstraint(["org_id"], ["orgs.id"], name="fk_recent_use_org_id"),
        sa.PrimaryKeyConstraint("org_id", "gpu_type", "tier", name="pk_recent_use"),
    )
    op.create_table(
        "reservations",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("org_id", sa.Text(), nullable=False),
        sa.Column("gpu_type", sa.Text(), nullable=False),
        sa.Column("region", sa.Text(), nullable=True),
        sa.Column("nodes", sa.BigInteger(), nullable=False),
        sa.Column("gpus_per_node", sa.BigInteger(), nullable=False),
        sa.Column("is_dedicated", sa.Boolean(), nullable=False),
        sa.Column("duration_seconds", sa.BigInteger(), nullable=False),
        sa.Column("starts_at", sa.DateTime(timezone=True), nullable=True),
        sa.Column("ends_at", sa.DateTime(timezone=True), nullable=True),
        sa.Column("price_idr", sa.BigInteger(), nullable=False),
        sa.Column("refunded_idr", sa.BigInteger(), nullable=False),
        sa.Column("note", sa.Text(), nullable=False),
        sa.Column("devices_by_node", sa.JSON(none_as_null=True), nullable=False),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("booked_at", sa.DateTime(timezone=True), nullable=True),
        sa.Column("cancelled_at", sa.DateTime(timezone=True), nullable=True),
        sa.ForeignKeyConstraint(["org_id"], ["orgs.id"], name="fk_reservations_org_id"),
        sa.PrimaryKeyConstraint("id", name="pk_reservations"),
    )
    op.create_index("ix_reservations_ends_at", "reservations", ["ends_at"], unique=False)
    op.create_index("ix_reservations_org_id_id", "reservations", ["org_id", "id"], unique=False)
    op.create_table(
        "sales",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("org_id", sa.Text(), nullable=False),
        sa.Column("top_up_id", sa.Text(), nullable=True),
        sa.Column("month", sa.Text(), nullable=True),
        sa.Column("invoice_id", sa.Text(), nullable=True),
        sa.Column("levy", sa.JSON(none_as_null=True), nullable=False),
        sa.Column("credited_price_idr", sa.BigInteger(), nullable=False),
        sa.Column("settlement", sa.JSON(none_as_null=True), nullable=True),
        sa.Column("is_open", sa.Boolean(), nullable=False),
        sa.Column("due_on", sa.Date(), nullable=True),
        sa.Column("remind_at", sa.DateTime(timezone=True), nullable=True),
        sa.ForeignKeyConstraint(["org_id"], ["orgs.id"], name="fk_sales_org_id"),
        sa.PrimaryKeyConstraint("id", name="pk_sales"),
    )
    op.create_index("ix_sales_is_open", "sales", ["is_open"], unique=False)
    op.create_index("ix_sales_org_id", "sales", ["org_id"], unique=False)
    op.create_index("ix_sales_remind_at", "sales", ["remind_at"], unique=False)
    op.create_table(
        "secrets",
        sa.Column("org_id", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("sealed", sa.LargeBinary(), nullable=False),
        sa.Column("updated_at", sa.DateTime(timezone=True), nullable=False),
        sa.ForeignKeyConstraint(["org_id"], ["orgs.id"], name="fk_secrets_org_id"),
        sa.PrimaryKeyConstraint("org_id", "name", name="pk_secrets"),
    )
    op.create_table(
        "spaces",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("org_id", sa.Text(), nullable=False),
        sa.Column("region", sa.Text(), nullable=False),
        sa.Column("store", sa.Text(), nullable=True),
        sa.Column("is_billed", sa.Boolean(), nullable=False),
        sa.Column("stored_bytes", sa.BigInteger(), nullable=False),
        sa.Column("unfinished_bytes", sa.BigInteger(), nullable=False),
        sa.ForeignKeyConstraint(["org_id"], ["orgs.id"], name="fk_spaces_org_id"),
        sa.PrimaryKeyConstraint("id", name="pk_spaces"),
    )
    op.create_index("ix_spaces_org_id", "spaces", ["org_id"], unique=False)
    op.create_table(
        "statements",
        sa.Column("org_id", sa.Text(), nullable=False),
        sa.Column("month", sa.Text(), nullable=False),
        sa.Column("content", sa.JSON(none_as_null=True), nullable=False),
        sa.ForeignKeyConstraint(["org_id"], ["orgs.id"], name="fk_statements_org_id"),
        sa.PrimaryKeyConstraint("org_id", "month", name="pk_statements"),
    )
    op.create_table(
        "storage_accounts",
        sa.Column("org_id", sa.Text(), nullable=False),
        sa.Column("stored_bytes", sa.BigInteger(), nullable=False),
        sa.Column("counted_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("byte_seconds", sa.Text(), nullable=False),
        sa.Column("remainder", sa.Text(), nullable=False),
        sa.Column("started_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("price_idr_per_gb_month", sa.BigInteger(), nullable=False),
        sa.Column("charges", sa.BigInteger(), nullable=False),
        sa.Column("owed_idr", sa.BigInteger(), nullable=False),
        sa.Column("paid_idr", sa.BigInteger(), nullable=False),
        sa.Column("due_at", sa.DateTime(timezone=True), nullable=False),
        sa.ForeignKeyConstraint(["org_id"], ["orgs.id"], name="fk_storage_accounts_org_id"),
        sa.PrimaryKeyConstraint("org_id", name="pk_storage_accounts"),
    )
    op.create_index("ix_storage_accounts_due_at", "storage_accounts", ["due_at"], unique=False)
    op.create_table(
        "storage_charges",
        sa.Column("org_id", sa.Text(), nullable=False),
        sa.Column("number", sa.BigInteger(), nullable=False),
        sa.Column("started_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("ended_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("byte_seconds", sa.Text(), nullable=False),
        sa.Column("price_idr_per_gb_month", sa.BigInteger(), nullable=False),
        sa.Column("cost_idr", sa.BigInteger(), nullable=False),
        sa.ForeignKeyConstraint(["org_id"], ["orgs.id"], name="fk_storage_charges_org_id"),
        sa.PrimaryKeyConstraint("org_id", "number", name="pk_storage_charges"),
    )
    op.create_table(
        "token_accounts",
        sa.Column("org_id", sa.Text(), nullable=False),
        sa.Column("owed_micro_idr", sa.BigInteger(), nullable=False),
        sa.Column("paid_idr", sa.BigInteger(), nullable=False),
        sa.Column("collected_at", sa.DateTime(timezone=True), nullable=True),
        sa.Column("due_at", sa.DateTime(timezone=True), nullable=True),
        sa.ForeignKeyConstraint(["org_id"], ["orgs.id"], name="fk_token_accounts_org_id"),
        sa.PrimaryKeyConstraint("org_id", name="pk_token_accounts"),
    )
    op.create_index("ix_token_accounts_due_at", "token_accounts", ["due_at"], unique=False)
    op.create_table(
        "token_records",
        sa.Column("org_id", sa.Text(), nullable=False),
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("started_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("model", sa.Text(), nullable=False),
        sa.Column("input_price_idr_per_million", sa.BigInteger(), nullable=False),
        sa.Column("output_price_idr_per_million", sa.BigInteger(), nullable=False),
        sa.Column("requests", sa.BigInteger(), nullable=False),
        sa.Column("input_tokens", sa.BigInteger(), nullable=False),
        sa.Column("output_tokens", sa.BigInteger(), nullable=False),
        sa.ForeignKeyConstraint(["org_id"], ["orgs.id"], name="fk_token_records_org_id"),
        sa.PrimaryKeyConstraint("org_id", "id", name="pk_token_records"),
    )
    op.create_table(
        "wallets",
        sa.Column("org_id", sa.Text(), nullable=False),
        sa.Column("balance_idr", sa.BigInteger(), nullable=False),
        sa.Column("entries", sa.BigInteger(), nullable=False),
        sa.Column("promo_idr", sa.BigInteger(), nullable=False),
        sa.Column("expiring_idr", sa.BigInteger(), nullable=False),
        sa.Column("unbilled_idr", sa.BigInteger(), nullable=False),
        sa.Column("invoiced_idr", sa.BigInteger(), nullable=False),
        sa.Column("debt_idr", sa.BigInteger(), nullable=False),
        sa.Column("open_from", sa.DateTime(timezone=True), nullable=False),
        sa.Column("discount_basis_points", sa.BigInteger(), nullable=False),
        sa.Column("credit_limit_idr", sa.BigInteger(), nullable=False),
        sa.Column("payment_days", sa.BigInteger(), nullable=False),
        sa.Column("suspension_note", sa.Text(), nullable=True),
        sa.Column("warned_at", sa.DateTime(timezone=True), nullable=True),
        sa.Column("warned_below_seconds", sa.BigInteger(), nullable=True),
        sa.CheckConstraint("balance_idr >= 0", name="never_negative"),
        sa.ForeignKeyConstraint(["org_id"], ["orgs.id"], name="fk_wallets_org_id"),
        sa.PrimaryKeyConstraint("org_id", name="pk_wallets"),
    )
    op.create_index("ix_wallets_open_from", "wallets", ["open_from"], unique=False)
    op.create_table(
        "webhooks",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("org_id", sa.Text(), nullable=False),
        sa.Column("url", sa.Text(), nullable=False),
        sa.Column("events", sa.JSON(), nullable=False),
        sa.Column("is_enabled", sa.Boolean(), nullable=False),
        sa.Column("sealed_secrets", sa.LargeBinary(), nullable=False),
        sa.Column("rotated_at", sa.DateTime(timezone=True), nullable=True),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.ForeignKeyConstraint(["org_id"], ["orgs.id"], name="fk_webhooks_org_id"),
        sa.PrimaryKeyConstraint("id", name="pk_webhooks"),
    )
    op.create_index("ix_webhooks_org_id", "webhooks", ["org_id"], unique=False)
    op.create_table(
        "api_keys",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("org_id", sa.Text(), nullable=True),
        sa.Column("member_id", sa.Text(), nullable=True),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("prefix", sa.Text(), nullable=False),
        sa.Column("secret_hash", sa.Text(), nullable=False),
        sa.Column("endpoint", sa.Text(), nullable=True),
        sa.Column("requests_per_minute", sa.BigInteger(), nullable=True),
        sa.Column("tokens_per_minute", sa.BigInteger(), nullable=True),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("revoked_at", sa.DateTime(timezone=True), nullable=True),
        sa.Column("user_id", sa.Text(), nullable=True),
        sa.Column("expires_at", sa.DateTime(timezone=True), nullable=True),
        sa.ForeignKeyConstraint(["member_id"], ["members.id"], name="fk_api_keys_member_id"),
        sa.ForeignKeyConstraint(["org_id"], ["orgs.id"], name="fk_api_keys_org_id"),
        sa.ForeignKeyConstraint(["user_id"], ["users.id"], name="fk_api_keys_user_id"),
        sa.PrimaryKeyConstraint("id", name="pk_api_keys"),
        sa.UniqueConstraint("secret_hash", name="uq_api_keys_secret_hash"),
    )
    op.create_index("ix_api_keys_org_id", "api_keys", ["org_id"], unique=False)
    op.create_index("ix_api_keys_user_id", "api_keys", ["user_id"], unique=False)
    op.create_table(
        "budgets",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("org_id", sa.Text(), nullable=False),
        sa.Column("project", sa.Text(), nullable=True),
        sa.Column("member_id", sa.Text(), nullable=True),
        sa.Column("amount_idr", sa.BigInteger(), nullable=False),
        sa.Column("alert_percents", sa.JSON(), nullable=False),
        sa.Column("hard_stop", sa.Boolean(), nullable=False),
        sa.Column("month", sa.Text(), nullable=False),
        sa.Column("spent_idr", sa.BigInteger(), nullable=False),
        sa.Column("alerted_percent", sa.BigInteger(), nullable=False),
        sa.ForeignKeyConstraint(["member_id"], ["members.id"], name="fk_budgets_member_id"),
        sa.ForeignKeyConstraint(["org_id"], ["orgs.id"], name="fk_budgets_org_id"),
        sa.PrimaryKeyConstraint("id", name="pk_budgets"),
    )
    op.create_index("ix_budgets_org_id", "budgets", ["org_id"], unique=False)
    op.create_table(
        "chunks",
        sa.Column("space_id", sa.Text(), nullable=False),
        sa.Column("sha256", sa.Text(), nullable=False),
        sa.Column("object_id", sa.Text(), nullable=False),
        sa.Column("size_bytes", sa.BigInteger(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("uses", sa.BigInteger(), nullable=False),
        sa.Column("expires_at", sa.DateTime(timezone=True), nullable=True),
        sa.ForeignKeyConstraint(["space_id"], ["spaces.id"], name="fk_chunks_space_id"),
        sa.PrimaryKeyConstraint("space_id", "sha256", name="pk_chunks"),
    )
    op.create_index("ix_chunks_expires_at", "chunks", ["expires_at"], unique=False)
    op.create_table(
        "deliveries",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("org_id", sa.Text(), nullable=False),
        sa.Column("webhook_id", sa.Text(), nullable=False),
        sa.Column("type", sa.Text(), nullable=False),
        sa.Column("payload", sa.JSON(none_as_null=True), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("tries", sa.JSON(), nullable=False),
        sa.Column("failures", sa.BigInteger(), nullable=False),
        sa.Column("next_try_at", sa.DateTime(timezone=True), nullable=True),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.ForeignKeyConstraint(["webhook_id"], ["webhooks.id"], name="fk_deliveries_webhook_id"),
        sa.PrimaryKeyConstraint("id", name="pk_deliveries"),
    )
    op.create_index("ix_deliveries_created_at", "deliveries", ["created_at"], unique=False)
    op.create_index("ix_deliveries_next_try_at", "deliveries", ["next_try_at"], unique=False)
    op.create_index("ix_deliveries_webhook_id_id", "deliveries", ["webhook_id", "id"], unique=False)
    op.create_table(
        "documents",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("org_id", sa.Text(), nullable=False),
        sa.Column("sale_id", sa.Text(), nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("year", sa.BigInteger(), nullable=False),
        sa.Column("sequence", sa.BigInteger(), nullable=False),
        sa.Column("issued_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("content", sa.JSON(none_as_null=True), nullable=False),
        sa.ForeignKeyConstraint(["org_id"], ["orgs.id"], name="fk_documents_org_id"),
        sa.ForeignKeyConstraint(["sale_id"], ["sales.id"], name="fk_documents_sale_id"),
        sa.PrimaryKeyConstraint("id", name="pk_documents"),
        sa.UniqueConstraint("kind", "year", "sequence", name="uq_documents_kind_year_sequence"),
    )
    op.create_index("ix_documents_issued_at", "documents", ["issued_at"], unique=False)
    op.create_index("ix_documents_org_id_id", "documents", ["org_id", "id"], unique=False)
    op.create_index("ix_documents_sale_id", "documents", ["sale_id"], unique=False)
    op.create_table(
        "endpoints",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("org_id", sa.Text(), nullable=False),
        sa.Column("member_id", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=True),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("spec", sa.JSON(none_as_null=True), nullable=False),
        sa.Column("blueprint", sa.JSON(none_as_null=True), nullable=False),
        sa.Column("is_proven", sa.Boolean(), nullable=False),
        sa.Column("fallback", sa.JSON(none_as_null=True), nullable=True),
        sa.Column("price_idr_per_gpu_hour", sa.BigInteger(), nullable=False),
        sa.Column("next_price_idr_per_gpu_hour", sa.BigInteger(), nullable=True),
        sa.Column("price_changes_at", sa.DateTime(timezone=True), nullable=True),
        sa.Column("wanted_replicas", sa.BigInteger(), nullable=False),
        sa.Column("is_stopped", sa.Boolean(), nullable=False),
        sa.Column("crashes", sa.BigInteger(), nullable=False),
        sa.Column("crashed_at", sa.DateTime(timezone=True), nullable=True),
        sa.Column("failure", sa.JSON(none_as_null=True), nullable=True),
        sa.Column("hindrance", sa.JSON(none_as_null=True), nullable=True),
        sa.ForeignKeyConstraint(["member_id"], ["members.id"], name="fk_endpoints_member_id"),
        sa.ForeignKeyConstraint(["org_id"], ["orgs.id"], name="fk_endpoints_org_id"),
        sa.PrimaryKeyConstraint("id", name="pk_endpoints"),
        sa.UniqueConstraint("org_id", "name", name="uq_endpoints_org_id_name"),
    )
    op.create_index("ix_endpoints_is_stopped", "endpoints", ["is_stopped"], unique=False)
    op.create_table(
        "links",
        sa.Column("token_hash", sa.Text(), nullable=False),
        sa.Column("purpose", sa.Text(), nullable=False),
        sa.Column("email", sa.Text(), nullable=True),
        sa.Column("user_id", sa.Text(), nullable=True),
        sa.Column("member_id", sa.Text(), nullable=True),
        sa.Column("org_id", sa.Text(), nullable=True),
        sa.Column("expires_at", sa.DateTime(timezone=True), nullable=False),
        sa.ForeignKeyConstraint(["member_id"], ["members.id"], name="fk_links_member_id"),
        sa.ForeignKeyConstraint(["org_id"], ["orgs.id"], name="fk_links_org_id"),
        sa.ForeignKeyConstraint(["user_id"], ["users.id"], name="fk_links_user_id"),
        sa.PrimaryKeyConstraint("token_hash", name="pk_links"),
    )
    op.create_index("ix_links_email", "links", ["email"], unique=False)
    op.create_index("ix_links_expires_at", "links", ["expires_at"], unique=False)
    op.create_table(
        "nodes",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("region", sa.Text(), nullable=False),
        sa.Column("gpu_type", sa.Text(), nullable=True),
        sa.Column("gpus", sa.BigInteger(), nullable=False),
        sa.Column("wiring", sa.JSON(none_as_null=True), nullable=True),
        sa.Column("hardware", sa.JSON(none_as_null=True), nullable=True),
        sa.Column("host_memory_mib", sa.BigInteger(), nullable=True),
        sa.Column("agent_version", sa.Text(), nullable=True),
        sa.Column("runtime", sa.Text(), nullable=True),
        sa.Column("takes_images", sa.Boolean(), nullable=False),
        sa.Column("has_shared_dir", sa.Boolean(), nullable=False),
        sa.Column("cached_volume_ids", sa.JSON(), nullable=False),
        sa.Column("address", sa.Text(), nullable=True),
        sa.Column("host", sa.Text(), nullable=True),
        sa.Column("credential_hash", sa.Text(), nullable=True),
        sa.Column("connection_id", sa.Text(), nullable=True),
        sa.Column("last_heard_at", sa.DateTime(timezone=True), nullable=True),
        sa.Column("is_cordoned", sa.Boolean(), nullable=False),
        sa.Column("is_draining", sa.Boolean(), nullable=False),
        sa.Column("fault", sa.Text(), nullable=True),
        sa.Column("self_test_id", sa.Text(), nullable=True),
        sa.Column("pool", sa.Text(), nullable=True),
        sa.Column("machine", sa.JSON(none_as_null=True), nullable=True),
        sa.Column("allocation_id", sa.Text(), nullable=True),
        sa.Column("attempt_id", sa.Text(), nullable=True),
        sa.Column("is_retired", sa.Boolean(), nullable=False),
        sa.Column("idle_since", sa.DateTime(timezone=True), nullable=True),
        sa.Column("boot_error", sa.Text(), nullable=True),
        sa.Column("retry_at", sa.DateTime(timezone=True), nullable=True),
        sa.Column("fabric", sa.Text(), nullable=True),
        sa.Column("leaf", sa.Text(), nullable=True),
        sa.Column("nvlink_domain", sa.Text(), nullable=True),
        sa.ForeignKeyConstraint(
            ["allocation_id"], ["allocations.id"], name="fk_nodes_allocation_id"
        ),
        sa.ForeignKeyConstraint(["pool"], ["pools.name"], name="fk_nodes_pool"),
        sa.PrimaryKeyConstraint("id", name="pk_nodes"),
        sa.UniqueConstraint("credential_hash", name="uq_nodes_credential_hash"),
        sa.UniqueConstraint("name", name="uq_nodes_name"),
    )
    op.create_index("ix_nodes_allocation_id", "nodes", ["allocation_id"], unique=False)
    op.create_index("ix_nodes_attempt_id", "nodes", ["attempt_id"], unique=False)
    op.create_index("ix_nodes_pool", "nodes", ["pool"], unique=False)
    op.create_table(
        "quota_requests",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("org_id", sa.Text(), nullable=False),
        sa.Column("member_id", sa.Text(), nullable=False),
        sa.Column("limit", sa.Text(), nullable=False),
        sa.Column("gpu_type", sa.Text(), nullable=True),
        sa.Column("project", sa.Text(), nullable=True),
        sa.Column("value", sa.Double(), nullable=False),
        sa.Column("reason", sa.Text(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("note", sa.Text(), nullable=False),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("decided_at", sa.DateTime(timezone=True), nullable=True),
        sa.ForeignKeyConstraint(["member_id"], ["members.id"], name="fk_quota_requests_member_id"),
        sa.ForeignKeyConstraint(["org_id"], ["orgs.id"], name="fk_quota_requests_org_id"),
        sa.PrimaryKeyConstraint("id", name="pk_quota_requests"),
    )
    op.create_index("ix_quota_requests_org_id", "quota_requests", ["org_id"], unique=False)
    op.create_index("ix_quota_requests_state", "quota_requests", ["state"], unique=False)
    op.create_table(
        "sweeps",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("org_id", sa.Text(), nullable=False),
        sa.Column("member_id", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("grid", sa.JSON(none_as_null=True), nullable=False),
        sa.Column("max_concurrent", sa.BigInteger(), nullable=True),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.ForeignKeyConstraint(["member_id"], ["members.id"], name="fk_sweeps_member_id"),
        sa.ForeignKeyConstraint(["org_id"], ["orgs.id"], name="fk_sweeps_org_id"),
        sa.PrimaryKeyConstraint("id", name="pk_sweeps"),
    )
    op.create_index("ix_sweeps_org_id_id", "sweeps", ["org_id", "id"], unique=False)
    op.create_table(
        "top_ups",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("org_id", sa.Text(), nullable=False),
        sa.Column("method", sa.Text(), nullable=False),
        sa.Column("levy", sa.JSON(none_as_null=True), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("sale_id", sa.Text(), nullable=True),
        sa.Column("payment_url", sa.Text(), nullable=True),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("expires_at", sa.DateTime(timezone=True), nullable=True),
        sa.Column("paid_at", sa.DateTime(timezone=True), nullable=True),
        sa.Column("news_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("ask_at", sa.DateTime(timezone=True), nullable=True),
        sa.ForeignKeyConstraint(["org_id"], ["orgs.id"], name="fk_top_ups_org_id"),
        sa.ForeignKeyConstraint(["sale_id"], ["sales.id"], name="fk_top_ups_sale_id"),
        sa.PrimaryKeyConstraint("id", name="pk_top_ups"),
    )
    op.create_index("ix_top_ups_ask_at", "top_ups", ["ask_at"], unique=False)
    op.create_index("ix_top_ups_org_id_id", "top_ups", ["org_id", "id"], unique=False)
    op.create_index("ix_top_ups_state_org_id", "top_ups", ["state", "org_id"], unique=False)
    op.create_table(
        "endpoint_minutes",
        sa.Column("endpoint_id", sa.Text(), nullable=False),
        sa.Column("minute", sa.BigInteger(), nullable=False),
        sa.Column("counts", sa.JSON(none_as_null=True), nullable=False),
        sa.ForeignKeyConstraint(
            ["endpoint_id"], ["endpoints.id"], name="fk_endpoint_minutes_endpoint_id"
        ),
        sa.PrimaryKeyConstraint("endpoint_id", "minute", name="pk_endpoint_minutes"),
    )
    op.create_index("ix_endpoint_minutes_minute", "endpoint_minutes", ["minute"], unique=False)
    op.create_table(
        "jobs",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("org_id", sa.Text(), nullable=False),
        sa.Column("member_id", sa.Text(), nullable=False),
        sa.Column("spec", sa.JSON(none_as_null=True), nullable=False),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("gpu_type", sa.Text(), nullable=False),
        sa.Column("region", sa.Text(), nullable=True),
        sa.Column("nodes", sa.BigInteger(), nullable=False),
        sa.Column("gpus_per_node", sa.BigInteger(), nullable=False),
        sa.Column("topology", sa.Text(), nullable=False),
        sa.Column("is_exclusive", sa.Boolean(), nullable=False),
        sa.Column("needs_image", sa.Boolean(), nullable=False),
        sa.Column("volume_ids", sa.Text(), nullable=False),
        sa.Column("tier", sa.Text(), nullable=False),
        sa.Column("priority", sa.BigInteger(), nullable=False),
        sa.Column("sweep_id", sa.Text(), nullable=True),
        sa.Column("reservation_id", sa.Text(), nullable=True),
        sa.Column("price_idr_per_gpu_hour", sa.BigInteger(), nullable=False),
        sa.Column("list_price_idr_per_gpu_hour", sa.BigInteger(), nullable=False),
        sa.Column("grace_seconds", sa.BigInteger(), nullable=False),
        sa.Column("runtime_left_seconds", sa.BigInteger(), nullable=True),
        sa.Column("cost_left_idr", sa.BigInteger(), nullable=True),
        sa.Column("endpoint_id", sa.Text(), nullable=True),
        sa.Column("service", sa.JSON(none_as_null=True), nullable=True),
        sa.Column("is_retiring", sa.Boolean(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("reason_code", sa.Text(), nullable=True),
        sa.Column("reason_message", sa.Text(), nullable=True),
        sa.Column("deadline_at", sa.DateTime(timezone=True), nullable=True),
        sa.Column("not_before", sa.DateTime(timezone=True), nullable=True),
        sa.Column("waiting_since", sa.DateTime(timezone=True), nullable=False),
        sa.Column("promise_rank", sa.BigInteger(), nullable=True),
        sa.Column("finished_at", sa.DateTime(timezone=True), nullable=True),
        sa.Column("cancel_requested", sa.Boolean(), nullable=False),
        sa.Column("exit_code", sa.BigInteger(), nullable=True),
        sa.Column("event_count", sa.BigInteger(), nullable=False),
        sa.Column("attempt_count", sa.BigInteger(), nullable=False),
        sa.Column("retry_count", sa.BigInteger(), nullable=False),
        sa.Column("restart_count", sa.BigInteger(), nullable=False),
        sa.Column("is_restarting", sa.Boolean(), nullable=False),
        sa.Column("suspect_node_ids", sa.JSON(), nullable=False),
        sa.ForeignKeyConstraint(["endpoint_id"], ["endpoints.id"], name="fk_jobs_endpoint_id"),
        sa.ForeignKeyConstraint(["member_id"], ["members.id"], name="fk_jobs_member_id"),
        sa.ForeignKeyConstraint(["org_id"], ["orgs.id"], name="fk_jobs_org_id"),
        sa.ForeignKeyConstraint(
            ["reservation_id"], ["reservations.id"], name="fk_jobs_reservation_id"
        ),
        sa.ForeignKeyConstraint(["sweep_id"], ["sweeps.id"], name="fk_jobs_sweep_id"),
        sa.PrimaryKeyConstraint("id", name="pk_jobs"),
    )
    op.create_index("ix_jobs_deadline_at", "jobs", ["deadline_at"], unique=False)
    op.create_index("ix_jobs_org_id_id", "jobs", ["org_id", "id"], unique=False)
    op.create_index("ix_jobs_state_org_id_id", "jobs", ["state", "org_id", "id"], unique=False)
    op.create_index("ix_jobs_sweep_id", "jobs", ["sweep_id"], unique=False)
    op.create_table(
        "join_tokens",
        sa.Column("token_hash", sa.Text(), nullable=False),
        sa.Column("region", sa.Text(), nullable=False),
        sa.Column("pool", sa.Text(), nullable=True),
        sa.Column("for_node_id", sa.Text(), nullable=True),
        sa.Column("expires_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("fabric", sa.Text(), nullable=True),
        sa.Column("leaf", sa.Text(), nullable=True),
        sa.Column("nvlink_domain", sa.Text(), nullable=True),
        sa.ForeignKeyConstraint(["for_node_id"], ["nodes.id"], name="fk_join_tokens_for_node_id"),
        sa.PrimaryKeyConstraint("token_hash", name="pk_join_tokens"),
    )
    op.create_index("ix_join_tokens_for_node_id", "join_tokens", ["for_node_id"], unique=False)
    op.create_table(
        "key_paces",
        sa.Column("key_id", sa.Text(), nullable=False),
        sa.Column("unit", sa.Text(), nullable=False),
        sa.Column("until_s", sa.Double(), nullable=False),
        sa.ForeignKeyConstraint(["key_id"], ["api_keys.id"], name="fk_key_paces_key_id"),
        sa.PrimaryKeyConstraint("key_id", "unit", name="pk_key_paces"),
    )
    op.create_table(
        "payments",
        sa.Column("transaction_id", sa.Text(), nullable=False),
        sa.Column("top_up_id", sa.Text(), nullable=False),
        sa.Column("sale_id", sa.Text(), nullable=True),
        sa.ForeignKeyConstraint(["sale_id"], ["sales.id"], name="fk_payments_sale_id"),
        sa.ForeignKeyConstraint(["top_up_id"], ["top_ups.id"], name="fk_payments_top_up_id"),
        sa.PrimaryKeyConstraint("transaction_id", name="pk_payments"),
    )
    op.create_index("ix_payments_top_up_id", "payments", ["top_up_id"], unique=False)
    op.create_table(
        "shared_models",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("endpoint_id", sa.Text(), nullable=False),
        sa.Column("input_price_idr_per_million", sa.BigInteger(), nullable=False),
        sa.Column("output_price_idr_per_million", sa.BigInteger(), nullable=False),
        sa.ForeignKeyConstraint(
            ["endpoint_id"], ["endpoints.id"], name="fk_shared_models_endpoint_id"
        ),
        sa.PrimaryKeyConstraint("name", name="pk_shared_models"),
    )
    op.create_index("ix_shared_models_endpoint_id", "shared_models", ["endpoint_id"], unique=False)
    op.create_table(
        "attempts",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("job_id", sa.Text(), nullable=False),
        sa.Column("org_id", sa.Text(), nullable=False),
        sa.Column("number", sa.BigInteger(), nullable=False),
        sa.Column("reservation_id", sa.Text(), nullable=True),
        sa.Column("master_address", sa.Text(), nullable=True),
        sa.Column("master_port", sa.BigInteger(), nullable=True),
        sa.Column("log_limit_bytes", sa.BigInteger(), nullable=False),
        sa.Column("sealed_secrets", sa.JSON(none_as_null=True), nullable=True),
        sa.Column("stores_checkpoints", sa.Boolean(), nullable=False),
        sa.Column("begun_round", sa.BigInteger(), nullable=False),
        sa.Column("settled_round", sa.BigInteger(), nullable=False),
        sa.Column("round_snapshot_ms", sa.BigInteger(), nullable=True),
        sa.Column("launched_at", sa.DateTime(timezone=True), nullable=True),
        sa.Column("released_at", sa.DateTime(timezone=True), nullable=True),
        sa.Column("started_at", sa.DateTime(timezone=True), nullable=True),
        sa.Column("ended_at", sa.DateTime(timezone=True), nullable=True),
        sa.Column("closed_at", sa.DateTime(timezone=True), nullable=True),
        sa.Column("reason_code", sa.Text(), nullable=True),
        sa.Column("reason_message", sa.Text(), nullable=True),
        sa.Column("blame", sa.Text(), nullable=True),
        sa.Column("exit_code", sa.BigInteger(), nullable=True),
        sa.Column("is_secondary", sa.Boolean(), nullable=False),
        sa.Column("stop_grace_seconds", sa.BigInteger(), nullable=True),
        sa.Column("stopped_at_ms", sa.BigInteger(), nullable=True),
        sa.ForeignKeyConstraint(["job_id"], ["jobs.id"], name="fk_attempts_job_id"),
        sa.ForeignKeyConstraint(
            ["reservation_id"], ["reservations.id"], name="fk_attempts_reservation_id"
        ),
        sa.PrimaryKeyConstraint("id", name="pk_attempts"),
        sa.UniqueConstraint("job_id", "number", name="uq_attempts_job_id_number"),
    )
    op.create_index("ix_attempts_closed_at", "attempts", ["closed_at"], unique=False)
    op.create_table(
        "dependencies",
        sa.Column("job_id", sa.Text(), nullable=False),
        sa.Column("after_job_id", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(["after_job_id"], ["jobs.id"], name="fk_dependencies_after_job_id"),
        sa.ForeignKeyConstraint(["job_id"], ["jobs.id"], name="fk_dependencies_job_id"),
        sa.PrimaryKeyConstraint("job_id", "after_job_id", name="pk_dependencies"),
    )
    op.create_index("ix_dependencies_after_job_id", "dependencies", ["after_job_id"], unique=False)
    op.create_table(
        "job_events",
        sa.Column("job_id", sa.Text(), nullable=False),
        sa.Column("number", sa.BigInteger(), nullable=False),
        sa.Column("at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("code", sa.Text(), nullable=False),
        sa.Column("message", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(["job_id"], ["jobs.id"], name="fk_job_events_job_id"),
        sa.PrimaryKeyConstraint("job_id", "number", name="pk_job_events"),
    )
    op.create_table(
        "log_chunks",
        sa.Column("job_id", sa.Text(), nullable=False),
        sa.Column("end_offset", sa.BigInteger(), nullable=False),
        sa.Column("source", sa.Text(), nullable=True),
        sa.Column("source_end", sa.BigInteger(), nullable=True),
        sa.Column("data", sa.LargeBinary(), nullable=False),
        sa.ForeignKeyConstraint(["job_id"], ["jobs.id"], name="fk_log_chunks_job_id"),
        sa.PrimaryKeyConstraint("job_id", "end_offset", name="pk_log_chunks"),
    )
    op.create_index(
        "ix_log_chunks_source_source_end", "log_chunks", ["source", "source_end"], unique=False
    )
    op.create_table(
        "log_heads",
        sa.Column("job_id", sa.Text(), nullable=False),
        sa.Column("size_bytes", sa.BigInteger(), nullable=False),
        sa.Column("archived_at", sa.DateTime(timezone=True), nullable=True),
        sa.Column("sha256", sa.Text(), nullable=True),
        sa.Column("store", sa.Text(), nullable=True),
        sa.ForeignKeyConstraint(["job_id"], ["jobs.id"], name="fk_log_heads_job_id"),
        sa.PrimaryKeyConstraint("job_id", name="pk_log_heads"),
    )
    op.create_index("ix_log_heads_archived_at", "log_heads", ["archived_at"], unique=False)
    op.create_table(
        "outputs",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("org_id", sa.Text(), nullable=False),
        sa.Column("job_id", sa.Text(), nullable=False),
        sa.Column("node_rank", sa.BigInteger(), nullable=False),
        sa.Column("path", sa.Text(), nullable=False),
        sa.Column("store", sa.Text(), nullable=True),
        sa.Column("sha256", sa.Text(), nullable=False),
        sa.Column("size_bytes", sa.BigInteger(), nullable=False),
        sa.ForeignKeyConstraint(["job_id"], ["jobs.id"], name="fk_outputs_job_id"),
        sa.ForeignKeyConstraint(["org_id"], ["orgs.id"], name="fk_outputs_org_id"),
        sa.PrimaryKeyConstraint("id", name="pk_outputs"),
        sa.UniqueConstraint("job_id", "node_rank", "path", name="uq_outputs_job_id_node_rank_path"),
    )
    op.create_table(
        "replicas",
        sa.Column("job_id", sa.Text(), nullable=False),
        sa.Column("endpoint_id", sa.Text(), nullable=False),
        sa.Column("revision", sa.Text(), nullable=False),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("retired_at", sa.DateTime(timezone=True), nullable=True),
        sa.Column("is_open", sa.Boolean(), nullable=False),
        sa.ForeignKeyConstraint(["endpoint_id"], ["endpoints.id"], name="fk_replicas_endpoint_id"),
        sa.ForeignKeyConstraint(["job_id"], ["jobs.id"], name="fk_replicas_job_id"),
        sa.PrimaryKeyConstraint("job_id", name="pk_replicas"),
    )
    op.create_index(
        "ix_replicas_endpoint_id_job_id", "replicas", ["endpoint_id", "job_id"], unique=False
    )
    op.create_index("ix_replicas_is_open", "replicas", ["is_open"], unique=False)
    op.create_table(
        "volumes",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("org_id", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=True),
        sa.Column("job_id", sa.Text(), nullable=True),
        sa.Column("space_id", sa.Text(), nullable=False),
        sa.Column("region", sa.Text(), nullable=False),
        sa.Column("version", sa.BigInteger(), nullable=False),
        sa.Column("files", sa.BigInteger(), nullable=False),
        sa.Column("size_bytes", sa.BigInteger(), nullable=False),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("review_at", sa.DateTime(timezone=True), nullable=True),
        sa.ForeignKeyConstraint(["job_id"], ["jobs.id"], name="fk_volumes_job_id"),
        sa.ForeignKeyConstraint(["org_id"], ["orgs.id"], name="fk_volumes_org_id"),
        sa.ForeignKeyConstraint(["space_id"], ["spaces.id"], name="fk_volumes_space_id"),
        sa.PrimaryKeyConstraint("id", name="pk_volumes"),
        sa.UniqueConstraint("job_id", name="uq_volumes_job_id"),
        sa.UniqueConstraint("org_id", "name", name="uq_volumes_org_id_name"),
    )
    op.create_index("ix_volumes_review_at", "volumes", ["review_at"], unique=False)
    op.create_table(
        "claims",
        sa.Column("node_id", sa.Text(), nullable=False),
        sa.Column("device", sa.BigInteger(), nullable=False),
        sa.Column("attempt_id", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(["attempt_id"], ["attempts.id"], name="fk_claims_attempt_id"),
        sa.ForeignKeyConstraint(["node_id"], ["nodes.id"], name="fk_claims_node_id"),
        sa.PrimaryKeyConstraint("node_id", "device", name="pk_claims"),
    )
    op.create_index("ix_claims_attempt_id", "claims", ["attempt_id"], unique=False)
    op.create_table(
        "gpu_totals",
        sa.Column("attempt_id", sa.Text(), nullable=False),
        sa.Column("node_rank", sa.BigInteger(), nullable=False),
        sa.Column("device", sa.BigInteger(), nullable=False),
        sa.Column("samples", sa.BigInteger(), nullable=False),
        sa.Column("seconds", sa.Double(), nullable=False),
        sa.Column("energy_joules", sa.Double(), nullable=True),
        sa.Column("idle_seconds", sa.Double(), nullable=False),
        sa.Column("idle_streak_seconds", sa.Double(), nullable=False),
        sa.Column("working_seconds", sa.Double(), nullable=False),
        sa.Column("busy_seconds", sa.Double(), nullable=False),
        sa.Column("clock_seconds", sa.Double(), nullable=False),
        sa.Column("starved_seconds", sa.Double(), nullable=False),
        sa.Column("throttled_seconds", sa.Double(), nullable=False),
        sa.ForeignKeyConstraint(["attempt_id"], ["attempts.id"], name="fk_gpu_totals_attempt_id"),
        sa.PrimaryKeyConstraint("attempt_id", "node_rank", "device", name="pk_gpu_totals"),
    )
    op.create_table(
        "meters",
        sa.Column("attempt_id", sa.Text(), nullable=False),
        sa.Column("org_id", sa.Text(), nullable=False),
        sa.Column("job_id", sa.Text(), nullable=False),
        sa.Column("job_name", sa.Text(), nullable=False),
        sa.Column("project", sa.Text(), nullable=False),
        sa.Column("member_id", sa.Text(), nullable=False),
        sa.Column("labels", sa.Text(), nullable=False),
        sa.Column("region", sa.Text(), nullable=False),
        sa.Column("gpu_type", sa.Text(), nullable=False),
        sa.Column("tier", sa.Text(), nullable=False),
        sa.Column("gpus", sa.BigInteger(), nullable=False),
        sa.Column("price_idr_per_gpu_hour", sa.BigInteger(), nullable=False),
        sa.Column("list_price_idr_per_gpu_hour", sa.BigInteger(), nullable=False),
        sa.Column("grace_seconds", sa.BigInteger(), nullable=False),
        sa.Column("runtime_left_seconds", sa.BigInteger(), nullable=True),
        sa.Column("cost_left_idr", sa.BigInteger(), nullable=True),
        sa.Column("started_at", sa.DateTime(timezone=True), nullable=True),
        sa.Column("seconds", sa.BigInteger(), nullable=False),
        sa.Column("cost_idr", sa.BigInteger(), nullable=False),
        sa.Column("refunded_idr", sa.BigInteger(), nullable=False),
        sa.Column("paid_idr", sa.BigInteger(), nullable=False),
        sa.Column("funded_seconds", sa.BigInteger(), nullable=False),
        sa.Column("due_at", sa.DateTime(timezone=True), nullable=True),
        sa.Column("closed_at", sa.DateTime(timezone=True), nullable=True),
        sa.ForeignKeyConstraint(["attempt_id"], ["attempts.id"], name="fk_meters_attempt_id"),
        sa.ForeignKeyConstraint(["org_id"], ["orgs.id"], name="fk_meters_org_id"),
        sa.PrimaryKeyConstraint("attempt_id", name="pk_meters"),
    )
    op.create_index("ix_meters_due_at", "meters", ["due_at"], unique=False)
    op.create_index("ix_meters_job_id", "meters", ["job_id"], unique=False)
    op.create_index("ix_meters_org_id_closed_at", "meters", ["org_id", "closed_at"], unique=False)
    op.create_table(
        "pins",
        sa.Column("attempt_id", sa.Text(), nullable=False),
        sa.Column("volume_id", sa.Text(), nullable=False),
        sa.Column("version", sa.BigInteger(), nullable=False),
        sa.Column("at", sa.DateTime(timezone=True), nullable=False),
        sa.ForeignKeyConstraint(["attempt_id"], ["attempts.id"], name="fk_pins_attempt_id"),
        sa.ForeignKeyConstraint(["volume_id"], ["volumes.id"], name="fk_pins_volume_id"),
        sa.PrimaryKeyConstraint("attempt_id", "volume_id", name="pk_pins"),
    )
    op.create_index("ix_pins_at", "pins", ["at"], unique=False)
    op.create_table(
        "seats",
        sa.Column("attempt_id", sa.Text(), nullable=False),
        sa.Column("node_rank", sa.BigInteger(), nullable=False),
        sa.Column("node_id", sa.Text(), nullable=False),
        sa.Column("agent_id", sa.Text(), nullable=False),
        sa.Column("node_name", sa.Text(), nullable=False),
        sa.Column("pool_image", sa.Text(), nullable=True),
        sa.Column("devices", sa.JSON(), nullable=False),
        sa.Column("phase", sa.BigInteger(), nullable=False),
        sa.Column("elapsed_ms", sa.BigInteger(), nullable=False),
        sa.Column("is_cut_off", sa.Boolean(), nullable=False),
        sa.Column("finished_well", sa.Boolean(), nullable=False),
        sa.Column("hogs_memory", sa.Boolean(), nullable=False),
        sa.Column("progress", sa.JSON(none_as_null=True), nullable=True),
        sa.Column("curve", sa.JSON(), nullable=False),
        sa.Column("first_step_ms", sa.BigInteger(), nullable=True),
        sa.Column("last_step_ms", sa.BigInteger(), nullable=True),
        sa.Column("snapshot_ms", sa.BigInteger(), nullable=True),
        sa.Column("stalled_ms", sa.BigInteger(), nullable=False),
        sa.Column("saved_round", sa.BigInteger(), nullable=False),
        sa.Column("is_serving", sa.Boolean(), nullable=False),
        sa.Column("serving_ms", sa.BigInteger(), nullable=True),
        sa.ForeignKeyConstraint(["attempt_id"], ["attempts.id"], name="fk_seats_attempt_id"),
        sa.ForeignKeyConstraint(["node_id"], ["nodes.id"], name="fk_seats_node_id"),
        sa.PrimaryKeyConstraint("attempt_id", "node_rank", name="pk_seats"),
    )
    op.create_index("ix_seats_agent_id_phase", "seats", ["agent_id", "phase"], unique=False)
    op.create_table(
        "snapshots",
        sa.Column("volume_id", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("version", sa.BigInteger(), nullable=False),
        sa.Column("files", sa.BigInteger(), nullable=False),
        sa.Column("size_bytes", sa.BigInteger(), nullable=False),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.ForeignKeyConstraint(["volume_id"], ["volumes.id"], name="fk_snapshots_volume_id"),
        sa.PrimaryKeyConstraint("volume_id", "name", name="pk_snapshots"),
    )
    op.create_table(
        "volume_files",
        sa.Column("volume_id", sa.Text(), nullable=False),
        sa.Column("path", sa.Text(), nullable=False),
        sa.Column("born", sa.BigInteger(), nullable=False),
        sa.Column("died", sa.BigInteger(), nullable=True),
        sa.Column("size_bytes", sa.BigInteger(), nullable=False),
        sa.Column("chunks", sa.JSON(), nullable=False),
        sa.Column("is_executable", sa.Boolean(), nullable=False),
        sa.Column("updated_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("expires_at", sa.DateTime(timezone=True), nullable=True),
        sa.ForeignKeyConstraint(["volume_id"], ["volumes.id"], name="fk_volume_files_volume_id"),
        sa.PrimaryKeyConstraint("volume_id", "path", "born", name="pk_volume_files"),
    )
    op.create_index("ix_volume_files_expires_at", "volume_files", ["expires_at"], unique=False)
    op.create_index(
        "ix_volume_files_volume_id_died", "volume_files", ["volume_id", "died"], unique=False
    )
    op.create_table(
        "refunds",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("attempt_id", sa.Text(), nullable=False),
        sa.Column("org_id", sa.Text(), nullable=False),
        sa.Column("job_id", sa.Text(), nullable=False),
        sa.Column("cause", sa.Text(), nullable=False),
        sa.Column("seconds", sa.BigInteger(), nullable=False),
        sa.Column("amount_idr", sa.BigInteger(), nullable=False),
        sa.Column("automatic_idr", sa.BigInteger(), nullable=False),
        sa.Column("paid_idr", sa.BigInteger(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("note", sa.Text(), nullable=False),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.ForeignKeyConstraint(
            ["attempt_id"], ["meters.attempt_id"], name="fk_refunds_attempt_id"
        ),
        sa.PrimaryKeyConstraint("id", name="pk_refunds"),
        sa.UniqueConstraint("attempt_id", name="uq_refunds_attempt_id"),
    )
    op.create_index(
        "ix_refunds_org_id_created_at", "refunds", ["org_id", "created_at"], unique=False
    )
    op.create_table(
        "usage_records",
        sa.Column("attempt_id", sa.Text(), nullable=False),
        sa.Column("first_second", sa.BigInteger(), nullable=False),
        sa.Column("end_second", sa.BigInteger(), nullable=False),
        sa.Column("org_id", sa.Text(), nullable=False),
        sa.Column("period", sa.BigInteger(), nullable=False),
        sa.Column("gpu_seconds", sa.BigInteger(), nullable=False),
        sa.Column("cost_idr", sa.BigInteger(), nullable=False),
        sa.Column("written_off_idr", sa.BigInteger(), nullable=False),
        sa.ForeignKeyConstraint(
            ["attempt_id"], ["meters.attempt_id"], name="fk_usage_records_attempt_id"
        ),
        sa.PrimaryKeyConstraint("attempt_id", "first_second", name="pk_usage_records"),
    )
    op.create_index(
        "ix_usage_records_org_id_period", "usage_records", ["org_id", "period"], unique=False
    )
    for table in (
        "documents",
        "ledger",
        "statements",
        "storage_charges",
        "usage_records",
    ):
        forbid_changes(table)
    forbid_changes_until_erasure("audit_log")
