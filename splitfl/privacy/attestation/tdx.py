"""Checks a quote of Intel TDX. dcap-qvl has the last word; the checks before it name the cause of a refusal."""

import json
from datetime import datetime
from types import ModuleType
from typing import Any

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from splitfl.core.errors import InputError
from splitfl.job.attestation import IntelFirmware, Requirements
from splitfl.privacy.attestation import dstack
from splitfl.privacy.attestation.certificates import Roots, check_dates, check_revocations, load
from splitfl.privacy.attestation.evidence import Evidence, Refused, malformed, untrusted
from splitfl.privacy.attestation.report import BOOT_ONLY, Report, combined

# Bits of TDATTRIBUTES. The low byte is for debugging and profiling.
_UNDER_DEBUG, _MIGRATABLE = 0xFF, 1 << 29


def library() -> ModuleType:
    try:
        import dcap_qvl
    except ModuleNotFoundError:
        raise InputError("Intel TDX needs dcap-qvl; run: pip install 'splitfl[attestation]'") from None
    return dcap_qvl


def verify(evidence: Evidence, roots: Roots, asked: Requirements, now: datetime) -> Report:
    qvl = library()
    quote = qvl.parse_quote(evidence.report)
    if not quote.is_tdx():
        raise malformed()
    root = _check_collateral(json.loads(evidence.collateral), quote.cert_chain_pem_bytes(), roots, now)
    body = quote.report
    _check_guest(body)

    seconds = int(now.timestamp())
    collateral = qvl.QuoteCollateralV3.from_json(evidence.collateral)
    verifier = qvl.QuoteVerifier(root.public_bytes(Encoding.DER))
    try:
        claims = verifier.verify_with_policy(evidence.report, collateral, seconds, qvl.QuotePolicy.claims_only(seconds))
    except ValueError as error:
        raise untrusted(f"the provider's quote does not hold (dcap-qvl says {str(error)[:200]!a})") from None
    tcb = json.loads(claims.to_json())["tcb"]
    _check_firmware(tcb, asked.min_firmware.tdx)

    parts = {
        "MRTD": body.mr_td.hex(),
        "RTMR0": body.rt_mr0.hex(),
        "RTMR1": body.rt_mr1.hex(),
        "RTMR2": body.rt_mr2.hex(),
    }
    if evidence.events:
        parts |= dstack.application(evidence.events, body.rt_mr3, with_gpus=bool(evidence.gpus))
        kind, covers = "dstack", "the OS image, the VM's shape, dstack's app-compose.json and its key provider"
    else:
        parts |= {"RTMR3": body.rt_mr3.hex(), "MRCONFIGID": body.mr_config_id.hex()}
        kind, covers = "tdx", BOOT_ONLY
    return Report(
        technology="tdx",
        measurement=combined(kind, parts),
        firmware=f"{tcb['status']} in Intel's evaluation {tcb['eval_data_number']}",
        vendor_root=roots.is_vendors(root),
        report_data=body.report_data,
        covers=covers,
        parts=tuple((name, value) for name, value in parts.items() if value),
    )


def _check_collateral(collateral: Any, quoted_chain: bytes | None, roots: Roots, now: datetime) -> x509.Certificate:
    """Returns the root."""
    attached_chain = collateral.get("pck_certificate_chain")
    chain = load(attached_chain.encode() if attached_chain else quoted_chain or b"")
    roots.check(chain, now)
    leaf, platform, root = chain
    check_revocations(bytes.fromhex(collateral["root_ca_crl"]), root, [platform], now)
    check_revocations(bytes.fromhex(collateral["pck_crl"]), platform, [leaf], now)
    for name in ("tcb_info", "qe_identity"):
        levels = json.loads(collateral[name])
        start, end = (datetime.fromisoformat(levels[key]) for key in ("issueDate", "nextUpdate"))
        check_dates("list of Intel's firmware levels", start, end, now)
    return root


def _check_guest(body: Any) -> None:
    attributes = int.from_bytes(body.td_attributes, "little")
    if attributes & _UNDER_DEBUG:
        raise Refused(
            "the provider's VM allows debugging, so its host can read it; ask for a VM without that attribute"
        )
    if attributes & _MIGRATABLE or any(getattr(body, "mr_service_td", b"")):
        raise Refused(
            "the provider's VM allows a migration agent, which can export its memory; ask for a VM that cannot migrate"
        )


def _check_firmware(tcb: dict[str, Any], asked: IntelFirmware) -> None:
    key = "privacy.attestation.min_firmware.tdx"
    if tcb["status"] != "UpToDate" and tcb["status"] not in asked.statuses:
        advisories = ", ".join(tcb["advisory_ids"]) or "no advisory"
        raise Refused(
            f"the provider's quote is genuine, but Intel rates its firmware {tcb['status']} ({advisories}); "
            f"ask the provider to update it, or add that status to {key}.statuses"
        )
    if tcb["eval_data_number"] < asked.evaluation:
        raise Refused(
            f"the provider's firmware is rated by Intel's evaluation {tcb['eval_data_number']}, where "
            f"{asked.evaluation} is needed; ask the provider for current collateral, or lower {key}.evaluation"
        )
