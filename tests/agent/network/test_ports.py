from gardu_agent.network import ports


def test_a_reserved_port_is_not_given_out_again_until_it_is_let_go():
    reservation = ports.reserve()
    assert ports.hold(reservation.port) is None
    reservation.token.close()
    ports.hold(reservation.port).close()
