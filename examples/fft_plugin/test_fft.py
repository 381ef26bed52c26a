from dnnbackend.conformance import ConformanceSuite


class TestFft(ConformanceSuite):
    backend = "fft"
